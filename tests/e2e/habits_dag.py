"""Run as a script by test_habits.py: a cluster from a setup task, a mapped @task.xtrain, and sensors, in dag.test()."""

import json
import os
import sys

from airflow.sdk import DAG, task

from airflow_provider_xtrain import XTrainCheckpointSensor, XTrainRunSensor

with DAG("habits", default_args={"storage": os.environ["HABITS_STORAGE"], "poke_interval": 1}) as dag:

    @task
    def make_cluster():
        return os.environ["HABITS_RAY"]

    @task.xtrain(
        ray_conn_id="in_database",
        ray_address=make_cluster().as_setup(),
        trainer="ray.train.data_parallel_trainer:DataParallelTrainer",
    )
    def scale(value, factor=10):
        import tempfile
        from pathlib import Path

        import ray.train

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "value").write_text(str(value))
            ray.train.report({"scaled": value * factor}, checkpoint=ray.train.Checkpoint.from_directory(folder))

    @task
    def write(results, *sensed):
        with open(os.environ["HABITS_OUTPUT"], "w") as file:
            json.dump([list(results), *sensed], file)

    scaled = scale.expand(value=[1, 2])
    sensors = [
        XTrainRunSensor(task_id="run", external_task_id="scale", external_map_index=1, deferrable=True),
        XTrainCheckpointSensor(task_id="checkpoint", external_task_id="scale", external_map_index=0, mode="reschedule"),
    ]
    scaled >> sensors
    write(scaled, *(sensor.output for sensor in sensors))

if __name__ == "__main__":
    sys.exit(dag.test().state != "success")
