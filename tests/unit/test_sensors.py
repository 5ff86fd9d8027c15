"""Sensors against real journals."""

import asyncio
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSkipException, TaskDeferred
from airflow.sdk import DAG

from airflow_provider_xtrain import XTrainCheckpointSensor, XTrainOperator, XTrainRunSensor, download_checkpoint
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.result import deliver, record_giving_up, record_outcome
from airflow_provider_xtrain.run.errors import InputError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Closed, Finished, Trial, TrialUpdate
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.sensors.conditions import CheckpointCondition, find_in_run
from tests.support.runs import Job, claim, new_run, report

CONTEXT = {"ti": SimpleNamespace(dag_id="dag", run_id="manual__2026-01-01T00:00:00+00:00")}


@pytest.fixture
def run(tmp_path):
    return new_run(task_uri(str(tmp_path), "dag", CONTEXT["ti"].run_id, "train"))


def save(job, losses):
    job.train(
        lambda session: [report(session, {"step": step, "loss": loss}, model=step) for step, loss in losses.items()]
    )


def finish(run):
    result = {"checkpoint": None, "best_checkpoint": None, "metrics": {"loss": 1}}
    run.journal.append(lambda state: Finished(result, attempt=len(state.attempts)))


def test_a_run_between_retries_is_not_a_failure_until_the_task_gives_up(run, tmp_path):
    sensor = XTrainRunSensor(task_id="wait", storage=tmp_path, external_task_id="train")
    assert not sensor.poke(CONTEXT)
    record_outcome(run, claim(run), Outcome("user_error", "ValueError: boom"))
    assert not sensor.poke(CONTEXT)

    record_giving_up(run, 1, XTrainError())
    with pytest.raises(AirflowFailException, match="boom"):
        sensor.poke(CONTEXT)
    with pytest.raises(AirflowSkipException):
        XTrainRunSensor(task_id="soft", run_uri=run.uri, soft_fail=True).execute(CONTEXT)

    claim(run)
    assert not sensor.poke(CONTEXT)
    finish(run)
    assert sensor.poke(CONTEXT).xcom_value["attempt_count"] == 2


def test_what_airflow_says_of_the_task_outranks_the_journal(run):
    with pytest.raises(InputError, match="upstream_failed"):
        find_in_run(run, None, "upstream_failed")
    record_giving_up(run, claim(run), XTrainError())
    assert find_in_run(run, None, "scheduled") is None
    finish(run)
    deliver(run, 1, 0)
    assert find_in_run(run, None, "success")
    assert find_in_run(run, None, "none") is None  # cleared, so a new generation is about to begin


def test_retention_leaves_what_a_sensor_handed_out(run):
    job = Job(run, Spec("a:b", keep_checkpoints=1))
    sensor = XTrainCheckpointSensor(task_id="wait", run_uri=run.uri, min_step=2)
    save(job, {1: 1.0})
    assert not sensor.poke(CONTEXT)
    save(job, {2: 0.5})
    found = sensor.poke(CONTEXT).xcom_value
    save(job, {3: 0.4, 4: 0.3})

    assert [checkpoint.step for checkpoint in run.journal.read().kept()] == [2, 4]
    assert (download_checkpoint(found) / "model").read_text() == "2"


@pytest.mark.parametrize(
    ("wanted", "step"),
    [
        (CheckpointCondition(), 4),
        (CheckpointCondition(metric="loss", threshold=0.2), 2),
        (CheckpointCondition(metric="loss", threshold=0.1), None),
        (CheckpointCondition(metric="loss", metric_mode="max", threshold=0.8), 1),
        (CheckpointCondition(metric="loss", min_step=3), 4),
    ],
)
def test_conditions_choose_the_checkpoint(run, wanted, step):
    save(Job(run, Spec("a:b", keep_checkpoints=9)), {1: 0.9, 2: 0.2, 3: float("nan"), 4: 0.5})
    assert (find_in_run(run, wanted, None) or {}).get("step") == step


def test_a_run_that_finishes_without_such_a_checkpoint_fails_the_sensor(run):
    save(Job(run), {1: 1.0})
    finish(run)
    with pytest.raises(AirflowFailException, match="Steps kept: 1"):
        XTrainCheckpointSensor(task_id="wait", run_uri=run.uri, min_step=5).poke(CONTEXT)


def test_a_deferred_sensor_follows_the_run_into_its_next_generation(run):
    claim(run)
    run.journal.append(lambda _: Closed())
    save(Job(run.successor()), {7: 1.0})
    sensor = XTrainCheckpointSensor(task_id="wait", run_uri=run.uri, deferrable=True)
    with pytest.raises(TaskDeferred) as deferred:
        sensor.execute(CONTEXT)
    trigger = type(deferred.value.trigger)(**deferred.value.trigger.serialize()[1])

    async def first_event():
        return await anext(trigger.run())

    assert sensor.execute_complete(CONTEXT, asyncio.run(first_event()).payload)["step"] == 7


@pytest.mark.parametrize("arguments", [{}, {"run_uri": "relative"}, {"run_uri": "/runs", "threshold": 1}])
def test_bad_arguments_fail_at_parse_time(arguments):
    with pytest.raises(InputError):
        XTrainCheckpointSensor(task_id="wait", **arguments)


def test_a_misspelt_task_of_the_same_dag_fails_at_once(tmp_path):
    with DAG("dag"):
        XTrainOperator(task_id="train", entrypoint="a:b")
        sensor = XTrainRunSensor(task_id="wait", storage=tmp_path, external_task_id="trian")

    with pytest.raises(AirflowFailException, match="Did you mean 'train'"):
        sensor.poke(CONTEXT)


def test_a_pin_outlives_its_trials_restart_from_zero(run):
    job = Job(run)
    job.train(lambda session: report(session, {}, model="pinned"), trial="t")
    found = find_in_run(run, CheckpointCondition(), None)
    run.journal.append(lambda _: TrialUpdate(Trial("t", "running", {}), reset=True))

    assert (download_checkpoint(found) / "model").read_text() == "pinned"


@pytest.mark.parametrize(("age", "waits"), [(None, True), (100, True), (110, False)])
def test_a_sensor_waits_for_a_job_that_outlives_its_failed_task(run, age, waits):
    claim(run)
    if age:
        write_heartbeat(run.store, 1, 0, 0, time=time.time() - age, every=45)
    with nullcontext() if waits else pytest.raises(InputError, match="task is over"):
        assert find_in_run(run, None, "failed") is None
