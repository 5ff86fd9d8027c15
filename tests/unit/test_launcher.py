import itertools
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_provider_xtrain.launch.bundle import module_package
from airflow_provider_xtrain.launch.clusters.static import StaticCluster
from airflow_provider_xtrain.launch.jobs import Jobs, UnreachableError
from airflow_provider_xtrain.launch.launcher import Launcher
from airflow_provider_xtrain.launch.request import JobRequest
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.decide import Try
from airflow_provider_xtrain.run.decisions.result import deliver
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from tests.support.contracts import commit
from tests.support.fake_ray import FakeRay
from tests.support.proxy import Proxy
from tests.support.runs import new_run, stored_entries
from tests.support.taps import WRITES, Crash, Tapped

REQUEST = JobRequest(Spec("train:main", {"lr": 0.1}), module_package("train", "1"))
NEW_CODE = replace(REQUEST, code=module_package("train", "2"))
NEW_CONFIG = replace(REQUEST, spec=Spec("train:main", {"lr": 0.2}))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)


@pytest.fixture
def ray():
    with FakeRay() as ray:
        yield ray


def launch(folder, jobs, request=REQUEST, access=None, **this):
    jobs = jobs if isinstance(jobs, Jobs) else Jobs(jobs.endpoint)
    run = Run.newest(str(folder), access or Access(outage_timeout=30))
    return Launcher(run, StaticCluster(jobs), request, Try(request.spec, request.fingerprint, **this)).launch(print)


def finish(folder):
    run = new_run(folder)
    run.journal.append_as(run.journal.read().attempt.number, lambda _: Finished({}))
    return run


def may_commit(folder, ray):
    """The live jobs that the journal would accept a commit from. It must know every job."""
    states = [Run(str(path), Access()).journal.read() for path in Path(folder).glob("gen-*")]
    claims = {attempt.job_id: state.is_live(attempt.number) for state in states for attempt in state.attempts}
    assert set(ray.jobs) <= set(claims)
    return [job_id for job_id in ray.live() if claims[job_id]]


def prepare(situation, folder, ray):
    """Brings a run into a situation, and returns the arguments of the try that meets it."""
    if situation != "nothing":
        first = launch(folder, ray)
        commit(new_run(folder), 1, step=5)
    if situation == "failed":
        ray.end(first.job_id)
    if situation == "head restarted":
        ray.restart_head()
    if situation == "cleared after success":
        deliver(finish(folder), 1, 0)
    return {
        "new code": {"request": NEW_CODE},
        "restart": {"request": NEW_CONFIG, "on_change": "restart"},
        "cleared after success": {"clears": 1},
    }.get(situation, {})


@pytest.mark.parametrize(
    "situation", ["nothing", "running", "failed", "head restarted", "new code", "restart", "cleared after success"]
)
def test_a_crash_after_any_write_or_request_ends_with_one_known_job(tmp_path, ray, situation):
    for last in itertools.count(1):
        folder, steps, crashed = tmp_path / str(last), itertools.count(1), True
        ray.restart_head()
        this, jobs = prepare(situation, folder, ray), Jobs(ray.address)

        def step(answer=None, steps=steps, last=last):
            if next(steps) == last:
                raise Crash
            return answer

        jobs._ask = lambda *arguments, ask=jobs._ask, step=step, **options: step(ask(*arguments, **options))
        access = Tapped(after=lambda method, _, step=step: method in WRITES and step())
        with suppress(Crash):
            launch(folder, jobs, access=access, number=2, **this)
            crashed = False
        survivors = may_commit(folder, ray)
        assert len(survivors) <= 1

        attempt = launch(folder, ray, number=3, **this)
        assert may_commit(folder, ray) == [attempt.job_id]
        assert attempt.fingerprint == this.get("request", REQUEST).fingerprint
        if survivors and "request" not in this:
            assert survivors == [attempt.job_id]
        if situation != "nothing":
            assert [checkpoint.step for checkpoint in Run(f"{folder}/gen-1", Access()).journal.read().kept()] == [5]
        assert not (folder / "gen-3").exists()
        if not crashed:
            break
    assert last > 2


@pytest.mark.parametrize("meanwhile", ["resumes", "restarts"])
def test_a_try_that_another_overtakes_attaches_to_the_others_job(tmp_path, ray, meanwhile):
    ray.end(launch(tmp_path, ray).job_id)
    this = {"request": NEW_CONFIG, "on_change": "restart"} if meanwhile == "restarts" else {}
    jobs, others = Jobs(ray.address), []

    def find(job_id, real=jobs.find):
        job = real(job_id)
        others.extend([] if others else [launch(tmp_path, ray, **this)])
        return job

    jobs.find = find
    assert launch(tmp_path, jobs, **this).job_id == others[0].job_id
    assert may_commit(tmp_path, ray) == [others[0].job_id]


def test_a_job_that_finishes_while_it_is_being_replaced_gives_its_result(tmp_path, ray):
    launch(tmp_path, ray)
    jobs = Jobs(ray.address)
    jobs.stop = lambda _: finish(tmp_path)
    assert launch(tmp_path, jobs, NEW_CODE) is None
    assert len(ray.jobs) == 1


def test_a_replaced_job_whose_heartbeat_looks_old_may_still_commit(tmp_path, ray, monkeypatch):
    first = launch(tmp_path, ray)
    run = new_run(tmp_path)
    run.store.write("attempts/1/heartbeat.json", b'{"time": 1}')
    jobs = Jobs(ray.address)
    jobs.stop = lambda _: None

    def save_and_end():
        commit(run, 1, step=5)
        ray.end(first.job_id)

    monkeypatch.setattr("time.sleep", lambda seconds: seconds and save_and_end())
    assert launch(tmp_path, jobs, NEW_CODE).number == 2
    assert [checkpoint.step for checkpoint in run.journal.read().kept()] == [5]


def test_a_result_is_returned_without_the_cluster(tmp_path, ray):
    launch(tmp_path, ray)
    finish(tmp_path)
    with ray.outage():
        assert launch(tmp_path, ray, number=2) is None


def test_a_refused_try_changes_nothing(tmp_path, ray):
    first, access = launch(tmp_path, ray), Tapped()
    with pytest.raises(InputError, match=r"config\.lr"):
        launch(tmp_path, ray, NEW_CONFIG, access)
    assert not [request for request in access.requests if request[0] in WRITES]
    assert ray.live() == [first.job_id]


@pytest.mark.parametrize("fault", ["throttle", "reset", "lose_reply", "not_found"])
@pytest.mark.parametrize("where", [{}, {"method": "POST"}, {"method": "PUT"}])
def test_a_failing_jobs_api_is_waited_out_and_one_job_is_submitted(tmp_path, ray, fault, where):
    with Proxy(ray.endpoint) as proxy:
        broken = proxy.fail(fault, times=3, **where)
        attempt = launch(tmp_path, proxy)
    assert broken.hits
    assert (attempt.number, list(ray.jobs)) == (1, [attempt.job_id])


@pytest.mark.parametrize(
    "answer",
    [(503, ""), (404, "404 page not found"), (404, {"kind": "Status", "status": "Failure"}), (200, "<html>Log in")],
)
def test_a_proxys_answer_does_not_pass_for_a_lost_job(tmp_path, ray, answer):
    first = launch(tmp_path, ray)
    ray.next_answers = [answer] * 5
    assert launch(tmp_path, ray).job_id == first.job_id
    assert len(ray.jobs) == 1


def test_an_unreachable_cluster_is_not_dead_and_a_heartbeat_means_alive(tmp_path, ray):
    first = launch(tmp_path, ray)
    with ray.outage():
        with pytest.raises(UnreachableError):
            launch(tmp_path, ray, access=Access(outage_timeout=0))
        write_heartbeat(new_run(tmp_path).store, 1, 1, 0)
        assert launch(tmp_path, ray, access=Access(outage_timeout=0)).job_id == first.job_id


@pytest.mark.parametrize(("version", "warned"), [("2.58.0", False), ("2.61.9", False), ("2.62.0", True)])
def test_an_untested_newer_ray_gets_a_warning_that_names_the_tested_range(tmp_path, ray, caplog, version, warned):
    ray.version = version
    assert launch(tmp_path, ray).number == 1
    assert ("tested with Ray 2.58 to 2.61" in caplog.text) is warned


@pytest.mark.parametrize(("version", "advice"), [("2.9.3", "Upgrade the cluster"), ("3.0.0.dev0", "new major version")])
def test_an_old_or_a_new_major_ray_is_refused_before_anything_is_claimed(tmp_path, ray, version, advice):
    ray.version = version
    with pytest.raises(InputError, match=advice):
        launch(tmp_path, ray)
    assert not new_run(tmp_path).exists()


def test_a_refused_submission_ends_the_attempt_and_quotes_no_secret(tmp_path, ray):
    ray.on_submit = lambda job: (400, f"TypeError: bad runtime_env {job['runtime_env']}"[:400])
    with pytest.raises(InputError) as raised:
        launch(tmp_path, ray, replace(REQUEST, storage_variables={"AWS_SECRET_ACCESS_KEY": "marker-secret"}))
    assert new_run(tmp_path).journal.read().attempt.outcome.cause == "bad_input"
    assert "marker-secret" not in str(raised.value) + json.dumps(stored_entries(new_run(tmp_path)))


def test_renewed_keys_do_not_replace_a_job(tmp_path, ray):
    tries = [launch(tmp_path, ray, replace(REQUEST, storage_variables={"AWS_SESSION_TOKEN": key})) for key in "ab"]
    assert tries[0].job_id == tries[1].job_id


def test_a_claim_whose_job_is_still_being_submitted_is_not_taken_for_a_lost_job(tmp_path, ray, monkeypatch):
    first = launch(tmp_path, ray)
    job, pauses = ray.jobs.pop(first.job_id), itertools.count(1)
    monkeypatch.setattr("time.sleep", lambda _: next(pauses) == 10 and ray.jobs.update({first.job_id: job}))
    assert (launch(tmp_path, ray).job_id, list(ray.jobs)) == (first.job_id, [first.job_id])
