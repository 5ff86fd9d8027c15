"""Following an attempt, from a worker or from the triggerer."""

import asyncio
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_xtrain import hooks, triggers
from airflow_provider_xtrain.launch.clusters.static import StaticCluster
from airflow_provider_xtrain.launch.jobs import Jobs
from airflow_provider_xtrain.launch.watcher import LOG_BYTES_PER_POLL, ExecutionTimeoutError, Watch, Watcher
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import StorageError
from airflow_provider_xtrain.run.failures.outcome import NO_STORAGE_EXIT_CODE, Outcome
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.journal import entry_key
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.triggers import XTrainTrigger
from tests.support.contracts import commit
from tests.support.fake_ray import FakeRay
from tests.support.runs import claim, new_run
from tests.support.taps import Clock, Tapped
from tests.support.waiting import wait_for


class Scene:
    def __init__(self, folder, ray):
        self.run, self.ray, self.clock, self.access, self.lines = new_run(folder), ray, Clock(), Tapped(), []
        claim(self.run)
        ray.jobs["job-1"] = {"status": "RUNNING"}
        self.log = Chunks(self.run.store, 1, "log")

    def watch(self, deadline=None):
        watch, cluster = Watch(self.run.uri, 1, 2, 300, deadline), StaticCluster(Jobs(self.ray.address, self.ray.token))
        self.watcher = Watcher(watch, Run(self.run.uri, self.access), cluster, self.lines.append, clock=self.clock)
        return self

    def poll(self, after=10, beat=False):
        """The attempt's outcome, if the watcher says that it is over."""
        self.clock.now += after
        if beat:
            write_heartbeat(self.run.store, 1, 0, 0)
        return self.watcher.poll() and self.run.journal.read().attempt.outcome


@pytest.fixture
def scene(tmp_path):
    with FakeRay("marker-secret") as ray:
        yield Scene(tmp_path, ray)


@pytest.mark.parametrize(
    ("job", "cause", "permanent"),
    [
        ({"status": "STOPPED"}, "stopped", False),
        ({"status": "SUCCEEDED", "exit_code": 0}, "crashed", False),
        ({"exit_code": -9}, "crashed", False),
        ({"message": "runtime_env setup failed: no such package"}, "bad_input", False),
        ({"exit_code": NO_STORAGE_EXIT_CODE, "message": "Logs:\nThe cluster cannot see /runs\n"}, "storage", True),
        ({"exit_code": NO_STORAGE_EXIT_CODE}, "storage", True),
        (None, "lost", False),
    ],
)
def test_a_job_that_ends_without_a_word_is_never_a_success(scene, job, cause, permanent):
    assert not scene.watch().poll()
    scene.ray.end("job-1", **job) if job else scene.ray.restart_head()
    outcome = scene.poll()
    assert (outcome.cause, outcome.permanent, scene.run.journal.read().result) == (cause, permanent, None)


def test_a_result_written_just_before_the_job_ends_stands(scene):
    def finish(_, key):
        if key.endswith("heartbeat.json"):
            scene.run.journal.append_as(1, lambda _: Finished({}))
            scene.ray.end("job-1", "SUCCEEDED")

    scene.access.after = finish
    assert scene.watch().poll().cause == "finished"


def test_a_beating_job_outlives_any_outage_of_the_jobs_api(scene):
    scene.watch()
    with scene.ray.outage():
        assert not any(scene.poll(after=86400, beat=True) for _ in range(10))
        assert len(scene.lines) == 1
        assert not any(scene.poll(after=100) for _ in range(3))
        assert scene.poll(after=200).cause == "lost"


def test_a_beating_job_outlives_a_refused_token(scene):
    scene.watch()
    scene.ray.token = "rotated"
    assert not any(scene.poll(after=86400, beat=True) for _ in range(3))
    assert "token is wrong" in scene.lines[0]


def test_a_running_job_without_a_heartbeat_is_stopped_and_fenced(scene):
    assert not scene.watch().poll(beat=True)
    assert not scene.poll()
    assert "no heartbeat" in scene.poll(after=301).message
    assert not scene.ray.live()


def test_a_job_that_began_between_two_rare_polls_is_not_silent(scene):
    scene.ray.jobs["job-1"]["status"] = "PENDING"
    assert not scene.watch().poll()
    scene.ray.jobs["job-1"]["status"] = "RUNNING"
    assert not scene.poll(after=600)


def test_a_job_pending_for_ever_is_abandoned_at_schedule_timeout(scene, monkeypatch):
    scene.ray.jobs["job-1"]["status"] = "PENDING"
    scene.watch()
    assert not any(scene.poll(after=1000) for _ in range(3))
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 3601)
    assert scene.poll().cause == "unschedulable"


def test_the_deadline_ends_the_watch(scene):
    with pytest.raises(ExecutionTimeoutError):
        scene.watch(deadline=time.time() - 1).poll()


def away(*_):
    raise StorageError("S3 is away")


def test_a_storage_outage_is_waited_out_within_the_limit(scene):
    assert not scene.watch().poll(beat=True)
    scene.access.before = away
    assert not any(scene.poll(after=95) for _ in range(3))
    scene.access.before = None
    assert not scene.poll(after=50)
    scene.access.before = away
    with pytest.raises(StorageError):
        scene.poll(after=301)


def test_an_old_answer_of_pending_does_not_end_a_job_that_has_started(scene, monkeypatch):
    scene.ray.jobs["job-1"] = {"status": "PENDING"}
    assert not scene.watch().poll(beat=True)
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert not scene.poll(beat=True)


def test_each_line_is_shown_once_with_bad_bytes_and_a_change_of_watcher(scene):
    scene.log.append(b"one \xff\xfe\n")
    scene.watch().poll()
    scene.log.append(b"two\n")
    record_outcome(scene.run, 1, Outcome("user_error", "no"))
    assert scene.watch().poll()
    assert scene.lines == ["one ��", "two"]


def test_a_flood_costs_a_bounded_poll_and_its_end_is_shown(scene):
    scene.log.append((b"x" * 1023 + b"\n") * 256)
    first = Path(scene.run.uri, "attempts/1/log/000001.txt")
    for number in range(2, 801):  # 200 MiB
        first.with_stem(f"{number:06d}").hardlink_to(first)
    Chunks(scene.run.store, 1, "log").append(b"ValueError: the end\n")
    record_outcome(scene.run, 1, Outcome("user_error", "no"))
    assert scene.watch().poll()
    assert scene.lines[-1] == "ValueError: the end"
    assert sum(map(len, scene.lines)) <= 2 * LOG_BYTES_PER_POLL
    assert sum("/log/" in key for _, key in scene.access.requests) < 30


def test_a_poll_reads_only_what_is_new(scene):
    scene.watch()
    for step in range(50):
        commit(scene.run, 1, step)
        scene.log.append(b"line\n")
    scene.poll()
    scene.access.requests.clear()
    scene.poll()
    assert [method for method, _ in scene.access.requests] == ["read", "read", "read", "write"]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 8, 13])
def test_chunks_are_counted(scene, count):
    for _ in range(count):
        scene.log.append(b"")
    assert {scene.log.count(at_least) for at_least in range(count + 1)} == {count}


@pytest.fixture
def trigger(scene, monkeypatch):
    connection = {"conn_type": "xtrain", "host": scene.ray.address, "password": scene.ray.token}
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(connection))
    monkeypatch.setattr(triggers, "_FOLLOW_TIMEOUT", 0.2)
    monkeypatch.setattr(hooks, "access", lambda *_, **__: scene.access)
    cluster = hooks.ClusterRef.choose("cluster", None)
    return XTrainTrigger(Watch(scene.run.uri, 1, 0.01, 300).to_json(), vars(cluster), None)


async def events_of(trigger):
    """Less the trigger's own arguments, which each must hand back."""
    events = [event.payload async for event in trigger.run()]
    assert [event.pop("handover") for event in events] == [trigger.serialize()[1]]
    return events


def test_the_trigger_is_rebuilt_from_a_row_without_secrets(scene, trigger):
    row = json.dumps(trigger.serialize()[1])
    assert "marker-secret" not in row
    scene.ray.end("job-1")
    assert asyncio.run(events_of(XTrainTrigger(**json.loads(row)))) == [{}]


def test_the_trigger_never_blocks_its_loop(scene, trigger):
    """Each request goes on only once the loop has answered it."""

    async def main():
        loop = asyncio.get_running_loop()

        def needs_the_loop(*_):
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            assert answered.wait(10)

        scene.access.before = needs_the_loop
        scene.ray.answer = lambda exchange, answer=scene.ray.answer: (needs_the_loop(), answer(exchange))
        scene.ray.end("job-1")
        return await events_of(trigger), await trigger.on_kill()

    assert asyncio.run(main()) == ([{}], None)


def test_on_kill_only_releases_and_does_so_through_a_hiccup(scene, trigger):
    hiccups = [away]
    scene.access.before = lambda method, _: method == "write" and hiccups and hiccups.pop()()
    asyncio.run(trigger.on_kill())
    assert json.loads(scene.run.store.read("attempts/1/watchers/000001.json"))["released"]
    assert (hiccups, scene.ray.live()) == ([], ["job-1"])


@pytest.mark.parametrize(("state", "released"), [("failed", True), ("none", True), ("deferred", False), (None, False)])
def test_before_airflow_3_3_a_cancelled_trigger_asks_whether_to_let_go(scene, trigger, monkeypatch, state, released):
    monkeypatch.setattr(triggers, "_AIRFLOW_CALLS_ON_KILL", False)
    monkeypatch.setattr(triggers, "task_state", lambda *_: state)
    ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="train", map_index=-1)
    monkeypatch.setattr(XTrainTrigger, "task_instance", ti, raising=False)

    async def main():
        running = asyncio.ensure_future(events_of(trigger))
        await asyncio.to_thread(wait_for, lambda: scene.run.store.names("attempts/1/watchers"))
        running.cancel()
        await asyncio.wait([running])
        return running.cancelled()

    assert asyncio.run(main())
    assert json.loads(scene.run.store.read("attempts/1/watchers/000001.json"))["released"] == released


def test_a_trigger_that_starts_in_an_outage_waits_it_out(scene, trigger):
    hiccups = [away]
    scene.access.before = lambda *_: hiccups and hiccups.pop()()
    scene.ray.end("job-1")
    assert asyncio.run(events_of(trigger)) == [{}]


def test_a_trigger_in_a_triggerer_does_not_fire_just_after_its_task_deferred(scene, trigger, monkeypatch):
    monkeypatch.setattr(triggers, "_SHORTEST_DEFERRAL", 0.5)
    trigger.task_instance = SimpleNamespace(dag_id="dag", run_id="run", task_id="train", map_index=-1)
    scene.ray.end("job-1")
    began = time.monotonic()
    assert asyncio.run(events_of(trigger)) == [{}]
    assert time.monotonic() - began >= 0.5


def test_trouble_in_the_trigger_reaches_the_task(scene, trigger):
    scene.access.before = lambda _, key: "heartbeat" in key and scene.run.store.write(entry_key(2), b'{"format": 99}')
    [event] = asyncio.run(events_of(trigger))
    assert event["watched"]
    assert "format 99" in event["trouble"]


def test_a_log_that_cannot_be_read_costs_no_result(scene):
    scene.access.before = lambda _, key: "/log/" in key and away()
    scene.run.journal.append_as(1, lambda _: Finished({}))
    assert scene.watch().poll().cause == "finished"
    assert "cannot be read" in scene.lines[0]


def test_a_killed_trigger_shows_the_jobs_last_lines_and_how_it_ended(scene, trigger, monkeypatch):
    monkeypatch.setattr(triggers, "_FOLLOW_TIMEOUT", 20)
    trigger._open()._log_line = scene.lines.append

    async def main():
        await trigger.on_kill()
        cleanup = asyncio.ensure_future(trigger.cleanup())
        for _ in range(3):  # as the triggerer does
            await asyncio.sleep(0.01)
            cleanup.cancel()
        scene.log.append(b"the last line\n")
        record_outcome(scene.run, 1, Outcome("stopped", "its task was marked"))
        await cleanup

    asyncio.run(main())
    assert scene.lines[-2:] == ["the last line", "Attempt 1 ended (stopped: its task was marked)."]


def test_runs_on_a_hung_dashboard_hold_up_neither_other_runs_nor_on_kill(scene, trigger, tmp_path):
    answered = threading.Event()

    async def main(hung):
        runs = [new_run(tmp_path / f"hung-{number}") for number in range(20)]
        stuck = [
            XTrainTrigger(Watch(run.uri, claim(run), 0.01, 300).to_json(), {"address": hung.address}, None)
            for run in runs
        ]
        tasks = [asyncio.ensure_future(events_of(trigger)) for trigger in stuck]
        await asyncio.to_thread(wait_for, lambda: all(run.store.names("attempts/1/watchers") for run in runs), 20)
        scene.ray.end("job-1")
        events = await asyncio.wait_for(events_of(trigger), 20)
        await asyncio.wait_for(stuck[0].on_kill(), 20)
        for task in tasks:
            task.cancel()
        return events, runs[0].store.read_json("attempts/1/watchers/000001.json")["released"]

    with FakeRay() as hung:
        hung.answer = lambda _: answered.wait(60)
        try:
            assert asyncio.run(main(hung)) == ([{}], True)
        finally:
            answered.set()
