"""What Airflow's users and Airflow's own failures do to a running job, on real components."""

import io
import time
import zipfile

import pytest

from airflow_provider_xtrain.run.leases.heartbeat import read_heartbeat
from airflow_provider_xtrain.run.leases.leases import RELEASE_GRACE
from tests.support.trainings import Trace, is_idle
from tests.support.waiting import wait_for


@pytest.fixture
def held(airflow, tmp_path):
    """Starts runs that commit step 1 and then wait."""

    def start(*dag_ids):
        runs = []
        for dag_id in dag_ids:
            trace = Trace(tmp_path / dag_id)
            runs.append(airflow.run(dag_id, config={"trace": str(trace.folder), "steps": 2, "wait_after": [1]}))
            runs[-1].trace = trace
        for run in runs:
            run.until(lambda run=run: run.trace.events("waiting"))
        return runs

    return start


def assert_stops(run, within=60):
    journal = run.stored().journal
    assert wait_for(lambda: journal.read().attempt.outcome, within, every=1).cause == "stopped"
    assert [one.step for one in journal.state.kept()] == [1]
    run.finish("failed")


def assert_one_job_finishes(run):
    run.trace.open(1)
    run.finish()
    assert (run.trace.steps(), run.xcom()["attempt_count"]) == ([1, 2], 1)


def outlive_the_grace(run):
    """Until the job has had more than the grace in which it would have stopped itself."""
    store, until = run.stored().store, time.time() + RELEASE_GRACE + 6
    run.until(lambda: read_heartbeat(store, 1)["time"] > until)


def test_marking_a_task_failed_stops_its_job(held, ray):
    runs = held("light", "blocking")
    for run in runs:
        run.mark("failed")
    for run in runs:
        assert_stops(run)
    wait_for(lambda: "Attempt 1 ended (stopped" in runs[0].log(), 30)
    assert "released its lease" in runs[1].log()
    wait_for(lambda: is_idle(ray))


def test_marking_a_task_failed_with_no_triggerer_stops_its_job(held, airflow, ray):
    (run,) = held("light")
    run.until(lambda: run.task()["state"] == "deferred")
    airflow.services["triggerer"].stop(grace=0)
    try:
        run.mark("failed")
        assert_stops(run)
    finally:
        airflow.start_component("triggerer")
    wait_for(lambda: is_idle(ray))


@pytest.mark.parametrize("dag_ids", [("deferred_timeout", "blocking_timeout"), ("dagrun_timeout",)])
def test_a_time_out_stops_the_job(held, ray, dag_ids):
    for run in held(*dag_ids):
        wait_for(run.ended, every=1)
        assert_stops(run)
    wait_for(lambda: is_idle(ray))


def test_clearing_a_running_task_never_leaves_two_jobs_or_stops_the_new_try(held):
    runs = held("light", "blocking")
    for run in runs:
        run.clear()
    for run in runs:
        run.until(lambda run=run: run.log().count("is Ray job") >= 2)
    outlive_the_grace(runs[-1])
    for run in runs:
        assert_one_job_finishes(run)


def test_an_evicted_worker_and_a_restarted_triggerer_leave_their_jobs_running(held, airflow):
    deferred, blocking = held("light", "blocking")
    blocking.process().terminate()
    airflow.services["triggerer"].stop(grace=20)
    airflow.start_component("triggerer")
    blocking.until(lambda: "Attaching to attempt 1" in blocking.log())
    outlive_the_grace(blocking)

    assert_one_job_finishes(deferred)
    assert_one_job_finishes(blocking)
    assert deferred.task()["try_number"] == 1


def test_a_stalled_triggerer_whose_trigger_was_adopted_does_not_stop_the_job(held, airflow):
    (run,) = held("light")
    store = run.stored().store
    run.until(lambda: len(store.names("attempts/1/watchers")) == 2)
    stalled = airflow.services["triggerer"].family()
    for process in stalled:
        process.suspend()
    try:
        airflow.start_component("triggerer", "second-triggerer")
        run.until(lambda: len(store.names("attempts/1/watchers")) == 3)
    finally:
        for process in stalled:
            process.resume()
    outlive_the_grace(run)

    assert_one_job_finishes(run)
    airflow.services.pop("second-triggerer").stop()
    airflow.restart("triggerer")


def test_a_sweep_that_is_marked_failed_stops_and_a_clear_resumes_it_leaving_no_secret(airflow, ray, tmp_path):
    trace = Trace(tmp_path)
    run = airflow.run("sweep", config={"trace": str(tmp_path), "steps": 2, "wait_before": [[1, 2]]})
    run.until(lambda: trace.events("waiting"))
    run.mark("failed")
    assert wait_for(lambda: run.stored().journal.read().attempt.outcome, 60, every=1).cause == "stopped"
    wait_for(lambda: is_idle(ray))

    trace.open(0)
    run.clear()
    run.finish()
    assert trace.steps() == [1, 2]
    store = run.stored().store
    stored = [store.read(name) for name in store.files()]
    archives = [zipfile.ZipFile(io.BytesIO(store.read(name))) for name in store.files() if name.endswith(".zip")]
    pickles = [archive.read(name) for archive in archives for name in archive.namelist()]
    assert pickles
    assert not [secret for secret in airflow.secrets if secret.encode() in b"".join(stored + pickles)]
