"""Reports on their way to Tune and the user's callbacks, on the real coordinator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from ray import cloudpickle
from ray.train import RunConfig, UserCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.relay import Relay
from airflow_provider_xtrain.runtime.train.restarts import Restarts, TrainingEndedError
from airflow_provider_xtrain.runtime.train.workers import Workers
from tests.support.runs import Job, new_run, report
from tests.support.waiting import wait_for


def test_a_trials_report_is_committed_before_it_is_relayed_and_the_wait_is_no_stall(tmp_path):
    job = Job(new_run(tmp_path))
    job.context = replace(job.context, relay=True)

    def train(session):
        report(session, {"rank": session.rank_info.rank}, model="weights")

    with ThreadPoolExecutor(2) as threads:
        training = threads.submit(job.train, train, 2, "trial")
        relayed = job.call(Relay.receive, "trial", False)
        committed = [checkpoint.path for checkpoint in job.run.journal.read().kept("trial")]
        silences = job.call(Progress.poll, []).silences
        has_gone_on = training.done()
        last = threads.submit(job.call, Relay.receive, "trial", True)
        outcomes = training.result()
        job.call(Relay.send, "trial", None)

    assert relayed.metrics_by_rank == [{"rank": 0}, {"rank": 1}]
    assert (committed, silences, has_gone_on) == ([relayed.row.checkpoint], {}, False)
    assert (outcomes, last.result()) == ([None, None], None)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_callbacks_error_ends_the_workers_and_does_not_cancel_the_program(tmp_path, monkeypatch, is_cancelled):
    job = Job(new_run(tmp_path / "run"))
    cancel_file = tmp_path / "cancel"
    ended = []

    class Failing(UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            raise KeyError("in the callback")

    def poll_like_rays_controller(trainer):
        (restarts,) = (callback for callback in trainer.run_config.callbacks if isinstance(callback, Restarts))
        if is_cancelled:
            cancel_file.touch()
        else:
            job.call(Relay.send, "", cloudpickle.dumps({}))
        with pytest.raises(TrainingEndedError):
            wait_for(restarts.on_poll)
        ended.append(True)

    monkeypatch.setattr(DataParallelTrainer, "fit", poll_like_rays_controller)
    trainer = DataParallelTrainer(print, run_config=RunConfig(callbacks=[Failing()]))
    context = replace(job.context, spec=replace(job.context.spec, keep_artifacts=False))
    reports = Workers(context, trainer, print, cancel_file).run()

    if is_cancelled:
        assert list(reports) == []
    else:
        with pytest.raises(KeyError, match="in the callback"):
            list(reports)

    assert ended
    assert cancel_file.exists() == is_cancelled
