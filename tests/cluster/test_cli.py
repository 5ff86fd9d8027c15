"""The installed command, on a real Ray and a real S3 server."""

import json
import os
import signal
import subprocess
import sys

import pytest

from airflow_provider_xtrain.run.journal.folder import Run
from tests.support.waiting import wait_for

TRAINING = """
import os, pathlib, tempfile, time
import ray.train

def main(config):
    done = 0
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            done = int(pathlib.Path(folder, "step").read_text())
    print("beginning after step", done)
    for step in range(done + 1, 5):
        while step == 3 and os.environ["XTRAIN_ATTEMPT"] == "1":
            time.sleep(1)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            metrics = {"step": step, "loss": config["lr"] / step}
            ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(folder))
"""
COMMAND = [sys.executable, "-m", "airflow_provider_xtrain.cli"]


@pytest.fixture
def place(ray, s3, tmp_path):
    variables = {"RAY_ADDRESS": ray.address, "RAY_AUTH_TOKEN": ray.token, "AWS_ENDPOINT_URL": s3.endpoint}
    return {"env": os.environ | variables, "cwd": tmp_path, "text": True}


@pytest.fixture
def xtrain(place):
    def call(*arguments):
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, **place)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return call


def test_check_tries_the_storage_from_the_cluster(xtrain, s3, s3_uri):
    checks = {check["name"]: check for check in xtrain("check", "--storage", s3_uri, "--json")["checks"]}
    assert [check for check in checks.values() if check["status"] != "ok"] == []
    assert "torch" in checks["packages"]["detail"]
    assert "storage from the cluster" in checks
    assert s3.access().open(s3_uri).files() == {}


@pytest.mark.slow
def test_a_run_stopped_by_ctrl_c_resumes_and_can_be_inspected(xtrain, place, ray, s3, s3_uri, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "job.yaml").write_text(f"entrypoint: train:main\nstorage: {s3_uri}\nmetric: loss\nconfig: {{lr: 1e-3}}")
    run = Run(f"{s3_uri}/job/gen-1", s3.access())

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job would pass on that it ignores it

    with subprocess.Popen([*COMMAND, "run", "job.yaml"], preexec_fn=hear_ctrl_c, **place) as first:
        try:
            wait_for(
                lambda: (
                    first.poll() is not None or any(checkpoint.step == 2 for checkpoint in run.journal.read().kept())
                )
            )
            first.send_signal(signal.SIGINT)
            assert first.wait(120) == 130
        finally:
            first.kill()
    wait_for(lambda: not ray.jobs.find(run.journal.read().attempts[0].job_id).live)

    result = xtrain("run", "job.yaml", "--json")
    assert (result["run_uri"], result["metrics"]["loss"]) == (run.uri, 0.001 / 4)
    assert xtrain("run", "job.yaml", "--json") == result
    assert [attempt["cause"] for attempt in xtrain("show", run.uri, "--json")["attempts"]] == ["stopped", "finished"]
    assert "beginning after step 2" in xtrain("logs", run.uri, "--attempt=2")
    assert [(summary["run_uri"], summary["status"]) for summary in xtrain("list", s3_uri, "--json")] == [
        (run.uri, "finished")
    ]

    xtrain("prune", run.uri, "--keep=1", "--yes")
    assert [checkpoint["step"] for checkpoint in xtrain("verify", run.uri, "--json")["checkpoints"]] == [4]
    xtrain("download", run.uri, "model")
    assert (tmp_path / "model/step").read_text() == "4"
