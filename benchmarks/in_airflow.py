"""What a real Airflow adds once a job has ended."""

from datetime import datetime
from statistics import median

from tests.support.deployment import Deployment
from tests.support.trainings import Trace


def end_to_success(rig):
    delays = {"deferred": [], "blocking": []}
    with Deployment(rig.folder / "airflow", rig.ray, rig.s3, {"AIRFLOW__XTRAIN__POLL_INTERVAL": "2"}) as airflow:
        for number, (mode, dag_id) in enumerate([("deferred", "light"), ("blocking", "blocking")] * 3):
            trace = Trace(rig.folder / f"end-{number}")
            # The pause outlasts a trigger's first 10 s, in which it does not fire.
            run = airflow.run(dag_id, config={"trace": str(trace.folder), "steps": 1, "pause": 15})
            run.finish()
            succeeded = datetime.fromisoformat(run.task()["end_date"].replace("Z", "+00:00")).timestamp()
            delays[mode].append(succeeded - run.stored().journal.state.attempt.ended)
    for mode, figures in delays.items():
        yield f"Job's end to task's success, {mode}, s", {"ours": median(figures)}
