"""The reports that a sweep's trials replay to Tune, on the real coordinator."""

import pytest

from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.runtime.coordinator.messages import TrialStart
from airflow_provider_xtrain.runtime.coordinator.sweeps import Sweeps
from tests.support.runs import Job, new_run, report

SPEC = Spec("a:b", metric="score", sweep=Sweep())


def start_trial(run, spec=SPEC):
    job = Job(run, spec)
    job.call(Sweeps.start_trial, "a", TrialStart({"lr": 1}, seen=0))
    return job


def save_one_and_lose_one(session):
    report(session, {"score": 1}, model=1)
    session.report({"score": 2})
    raise RuntimeError("boom")


def backlog_scores(job):
    return [row.metrics["score"] for row in job.call(Sweeps.backlog, "a").rows]


@pytest.mark.parametrize("is_retry", [False, True])
def test_a_trial_replays_what_was_saved_and_forgets_what_was_lost(tmp_path, is_retry):
    job = start_trial(new_run(tmp_path))
    job.train(save_one_and_lose_one, trial="a")
    if is_retry:
        job = start_trial(job.run)
    assert backlog_scores(job) == [1]

    def resume(session):
        session.start_folder()
        session.report({"score": 3})

    assert job.train(resume, trial="a") == [None]
    job.call(Sweeps.end_trial, "a")
    job.call(Sweeps.require_metric)

    assert backlog_scores(job) == [1, 3]
    state = job.run.journal.read()
    assert (state.trials["a"].metrics, state.trials["a"].iterations) == ({"score": 3}, 2)


def test_a_trial_that_was_reset_has_nothing_to_replay(tmp_path):
    job = start_trial(new_run(tmp_path))
    job.train(save_one_and_lose_one, trial="a")
    job.call(Sweeps.reset_trial, "a")

    assert backlog_scores(job) == []
    assert job.run.journal.read().trials["a"].iterations == 0
    assert backlog_scores(start_trial(job.run)) == []


def test_a_sweep_fails_on_its_missing_metric_only_if_a_trial_has_reported(tmp_path):
    job = start_trial(new_run(tmp_path))
    job.call(Sweeps.require_metric)
    job.train(lambda session: session.report({"loss": 1}), trial="a")

    with pytest.raises(InputError, match="'score' was never reported"):
        job.call(Sweeps.require_metric)
