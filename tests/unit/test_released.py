"""What a release stored in Airflow's database, works in every later one."""

import asyncio
import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from airflow_provider_xtrain import XTrainCheckpointSensor, XTrainOperator, XTuneOperator
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from tests.support.contracts import commit
from tests.support.fake_ray import FakeRay
from tests.support.released import FIXTURES
from tests.support.runs import new_run
from tests.unit.test_operator import Instance, defer, finish

RELEASES = sorted(path.stem for path in (FIXTURES / "deferred").glob("*.json"))


@pytest.fixture
def ray(monkeypatch):
    with FakeRay() as ray:
        monkeypatch.setenv("AIRFLOW_CONN_XTRAIN_DEFAULT", json.dumps({"conn_type": "xtrain", "host": ray.address}))
        yield ray


@pytest.mark.parametrize(
    ("kind", "arguments", "fingerprint"),
    [
        (XTrainOperator, {}, "eec125c2e22e33138b9585bda7ef0ce733b8526bdf91eefce6cb619edba396f7"),
        (
            XTrainOperator,
            {"config": {"lr": 0.1}, "num_workers": (1, 2), "stall_timeout": 60, "runtime_env": {"pip": ["x"]}},
            "ba0d46deef46df552af975029e819b5d2f281094864e2a472b9aed8d694c0b39",
        ),
        (
            XTrainOperator,
            {"entrypoint": None, "script": "/opt/train.py", "args": ["--lr", 1], "checkpoint_glob": "out/*"},
            "418cbf34c37018b975f3651d84fe75a731abdd2761abd8d7bd06cbe185bce5f7",
        ),
        (
            XTuneOperator,
            {"search_space": {"x": {"grid": [1, 2]}}, "scheduler": "asha", "metric": "loss"},
            "2d0f6d7913a0506cd430843774d3fb0bed741b13a00cca3fd0d2755911e5c10a",
        ),
    ],
)
def test_a_task_keeps_its_fingerprint_so_a_retry_after_an_upgrade_attaches(ray, tmp_path, kind, arguments, fingerprint):
    defer(kind(task_id="train", storage=tmp_path, **{"entrypoint": "a:b", **arguments}), Instance())
    (claim,) = tmp_path.rglob("journal/000001.json")

    assert json.loads(claim.read_text())["fingerprint"] == fingerprint


class Deferred:
    """The trigger rows and XComs that a release stored for a task and its sensor, and that task's run."""

    def __init__(self, release, storage, ray):
        text = (FIXTURES / f"deferred/{release}.json").read_text().replace("/tmp/stored/runs", str(storage))
        self.rows = json.loads(text)
        folder = Path(self.rows["xcom"]["xtrain_run"]["run_uri"]).parent
        self.run = new_run(shutil.copytree(FIXTURES / f"deferred/{release}", folder))
        self.job = {"status": "RUNNING", "metadata": {"xtrain_run_uri": self.run.uri}}
        ray.jobs[self.run.journal.read().attempt.job_id] = self.job
        self.operator = XTrainOperator(task_id="train", entrypoint="a:b", storage=storage)

    def wake(self, name, task, ti=None):
        """Do as Airflow does: build the trigger from its row, and call the task's method with the event."""
        row = self.rows[name]
        trigger = pkgutil.resolve_name(row["classpath"])(**row["kwargs"])
        assert trigger.serialize() == (row["classpath"], row["kwargs"])

        async def first_event():
            return await anext(trigger.run())

        return getattr(task, row["next_method"])({"ti": ti or Instance()}, event=asyncio.run(first_event()).payload)


@pytest.fixture(params=RELEASES)
def deferred(request, tmp_path, ray):
    return Deferred(request.param, tmp_path, ray)


def test_a_task_that_a_release_deferred_gets_its_result_and_its_link(deferred):
    finish(deferred.job)
    result = deferred.wake("operator", deferred.operator)
    (link,) = deferred.operator.operator_extra_links

    assert (result["run_uri"], result["attempt_count"]) == (deferred.run.uri, 1)
    assert link.get_link(deferred.operator, ti_key=None) == deferred.rows["xcom"][link.xcom_key]


def test_an_event_that_a_release_stored_completes_the_task(deferred):
    record_outcome(deferred.run, 1, Outcome("user_error", "ValueError: boom"))
    handover = deferred.rows["operator"]["kwargs"]

    for event, message in [({}, "boom"), ({"trouble": "S3 is away", "watched": True}, "S3 is away")]:
        with pytest.raises(Exception, match=message):
            deferred.operator.execute_complete({"ti": Instance()}, {"handover": handover, **event})


def test_a_sensor_that_a_release_deferred_gets_its_checkpoint(deferred):
    commit(deferred.run, 1, step=2)
    sensor = XTrainCheckpointSensor(task_id="wait", run_uri="/unused")

    assert deferred.wake("sensor", sensor)["step"] == 2


def test_a_retry_attaches_to_a_releases_job_and_stores_what_the_release_did(deferred, ray):
    ti = Instance(try_number=2, max_tries=1)
    trigger = defer(deferred.operator, ti).trigger
    released, (classpath, kwargs) = deferred.rows["operator"], trigger.serialize()
    expected = {**released["kwargs"], "first_mark": 2, "job_page": ti.pushed["_link_RayJobLink"]}

    assert (classpath, kwargs, len(ray.jobs)) == (released["classpath"], expected, 1)
    assert ti.pushed["xtrain_run"] == deferred.rows["xcom"]["xtrain_run"]
