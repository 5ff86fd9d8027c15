"""A preempted attempt is followed by another in the same try. The tests play the job."""

import json
import time
from datetime import timedelta

import pytest
from airflow.providers.common.compat.sdk import AirflowTaskTimeout, TaskDeferred

from airflow_provider_xtrain.cli import main
from airflow_provider_xtrain.launch.supervisor import conclude
from airflow_provider_xtrain.launch.watcher import Watch
from airflow_provider_xtrain.lifecycle.finishing import request_stop
from airflow_provider_xtrain.operators.execution import Execution
from airflow_provider_xtrain.run.decisions import failure_policy
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import FencedError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Commit, Trial, TrialUpdate
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from tests.support.runs import claim, new_run
from tests.unit.test_operator import Instance, defer, finish

PREEMPTED = Outcome("preempted", "its node was drained")


def commit(run, attempt):
    checkpoint = Checkpoint(f"attempts/{attempt}/checkpoints/1", {}, {}, step=attempt, index=attempt)
    run.journal.append_as(attempt, lambda _: Commit(checkpoint, []))


def finish_a_trial(run, attempt):
    run.journal.append_as(attempt, lambda _: TrialUpdate(Trial(f"trial-{attempt}", "finished", {})))


def preempt(job, saves=True):
    run = Run(job["metadata"]["xtrain_run_uri"], Access())
    attempt = int(job["metadata"]["xtrain_attempt"])
    if saves:
        commit(run, attempt)
    record_outcome(run, attempt, PREEMPTED)
    job["status"] = "FAILED"


def preempted_until(last_attempt):
    return lambda job: finish(job) if job["metadata"]["xtrain_attempt"] == str(last_attempt) else preempt(job)


def goes_on_after(run, work=None, try_number=1):
    attempt = claim(run, try_number=try_number)
    if work:
        work(run, attempt)
    record_outcome(run, attempt, PREEMPTED)
    return failure_policy.decide_on_ended_attempt(run.journal.state).action == "next_attempt"


@pytest.mark.parametrize("work", [commit, finish_a_trial])
def test_a_try_ends_after_five_preemptions_in_a_row_without_progress(tmp_path, work):
    run = new_run(tmp_path)
    assert [goes_on_after(run) for _ in range(4)] == [True] * 4
    assert goes_on_after(run, work)
    assert [goes_on_after(run) for _ in range(5)] == [True, True, True, True, False]
    assert goes_on_after(run, try_number=2)


def test_a_try_ends_at_last_even_if_each_attempt_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(failure_policy, "MOST_PREEMPTIONS", 7)
    run = new_run(tmp_path)
    assert [goes_on_after(run, commit) for _ in range(7)] == [True] * 6 + [False]


def test_no_attempt_follows_another_cause_a_stop_or_a_takeover(tmp_path):
    run = new_run(tmp_path)
    record_outcome(run, claim(run), Outcome("node_lost", "its node died"))
    assert failure_policy.decide_on_ended_attempt(run.journal.state).action == "fail_try"
    assert not goes_on_after(run, request_stop)
    assert goes_on_after(run)
    claim(run, try_number=2)
    with pytest.raises(FencedError):
        conclude(run, Watch(run.uri, 3, 1, 1), 1, True, print)


@pytest.fixture
def log_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(Execution, "_log_line", lambda _, line: lines.append(line))
    return lines


def test_a_task_with_no_retries_outlasts_many_preemptions(ray, operator, log_lines):
    ray.on_submit = preempted_until(8)
    result = operator(deferrable=False).execute({"ti": Instance()})
    assert result["attempt_count"] == 8
    assert "Attempt 7 was preempted. That costs no retry" in str(log_lines)
    assert "Resuming from step 7" in str(log_lines)


def test_a_task_that_never_gets_further_fails_with_a_retry(ray, operator, log_lines):
    ray.on_submit = lambda job: preempt(job, saves=False)
    with pytest.raises(XTrainError, match=r"(?s)Attempt 5 did not finish.*preempted.*Airflow will retry"):
        operator(deferrable=False, retries=1).execute({"ti": Instance(max_tries=1)})
    assert "5 attempts in a row were preempted" in log_lines[-1]


@pytest.fixture
def preempted_while_deferred(ray, operator):
    """A function that wakes the task, and the arguments of its trigger."""

    def new_task():
        return operator(execution_timeout=timedelta(hours=1))

    handover = defer(new_task(), Instance()).trigger.serialize()[1]
    preempt(*ray.jobs.values())
    return lambda stored: new_task().execute_complete({"ti": Instance()}, {"handover": stored}), handover


def test_a_deferred_task_defers_again_and_keeps_its_deadline(ray, preempted_while_deferred):
    wake, first = preempted_while_deferred
    with pytest.raises(TaskDeferred) as deferred:
        wake(first)
    second = deferred.value.trigger.serialize()[1]
    assert second["watch"] == first["watch"] | {"attempt": 2}

    finish(list(ray.jobs.values())[-1])
    assert wake(second)["attempt_count"] == 2


def test_no_attempt_starts_after_the_deadline(ray, preempted_while_deferred):
    wake, handover = preempted_while_deferred
    handover["watch"]["deadline"] = time.time() - 1
    with pytest.raises(AirflowTaskTimeout):
        wake(handover)
    assert len(ray.jobs) == 1


def test_xtrain_run_outlasts_a_preemption(ray, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.token)
    monkeypatch.chdir(tmp_path)
    ray.on_submit = preempted_until(2)
    assert main(["run", "a:b", "--ray-address", ray.address, "--storage", "runs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["attempt_count"] == 2
