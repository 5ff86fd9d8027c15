"""Reports on their way to Tune and the user's callbacks, on the real coordinator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.relay import Relay
from tests.support.runs import Job, new_run, report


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
