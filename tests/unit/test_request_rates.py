"""A job and its watcher, on a simulated clock: how many requests they make, and how soon a stop is noticed."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.launch.jobs import Job
from airflow_provider_xtrain.launch.watcher import Watch, Watcher
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.history.chunks import Chunks, flush_interval
from airflow_provider_xtrain.run.history.time_spent import TimeSpent
from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.leases import RELEASE_GRACE, WatcherLease, release
from airflow_provider_xtrain.runtime.driver.monitor import StorageMonitor
from tests.support.runs import claim, new_run
from tests.support.taps import WRITES, Clock, Tapped


class Scene:
    def __init__(self, folder, **spec):
        self.clock, self.access = Clock(), Tapped()
        run = new_run(folder)
        claim(run, Spec("a:b", **spec))
        self.run, self.job = run, Job("RUNNING")
        cluster = SimpleNamespace(find=lambda *_: self.job, clean_up=lambda *_: None)
        self.watcher = Watcher(Watch(run.uri, 1, 2, 25), Run(run.uri, self.access), cluster, len, clock=self.clock)
        own = Run(run.uri, self.access)
        self.monitor = StorageMonitor(own, 1, self.clock)
        self.streams = [Chunks(own.store, 1, name) for name in ("log", "metrics")]
        self.due = dict.fromkeys(("watcher", "monitor", "streams"), 0)
        self.let_pass(10)

    def skip_hours(self):
        """They have aged, and nothing is overdue."""
        self.watcher._began = self.monitor._began = self.clock.now - 7200
        self.let_pass(200)
        self.access.requests.clear()

    def let_pass(self, seconds, watched=True):
        """How many seconds in the job decided to stop, if it did."""
        began = self.clock.now
        while (now := min(self.due.values())) < began + seconds:
            self.clock.now = now
            if self.due["watcher"] == now:
                assert not (watched and self.watcher.poll())
                self.due["watcher"] += self.watcher.pause
            elif self.due["streams"] == now:
                for stream in self.streams:
                    stream.append(b"line\n")
                self.due["streams"] += flush_interval(self.monitor.age)
            elif self.monitor.poll(0, {"phase": "training"}, TimeSpent()):
                return now - began
            else:
                self.due["monitor"] += self.monitor.pause
        return None


def test_a_run_that_is_hours_old_makes_about_1400_requests_an_hour(tmp_path):
    scene = Scene(tmp_path)
    scene.skip_hours()
    assert scene.let_pass(3600) is None
    counts = Counter("PUT" if method in WRITES else "GET" for method, _ in scene.access.requests)

    assert counts["PUT"] <= 312
    assert counts["GET"] <= 1116


@pytest.mark.parametrize("is_old", [False, True])
def test_a_released_job_stops_after_its_grace_however_old_it_is(tmp_path, is_old):
    scene = Scene(tmp_path)
    if is_old:
        scene.skip_hours()
    scene.watcher.release()
    assert RELEASE_GRACE <= scene.let_pass(600, watched=False) <= RELEASE_GRACE + 5


def test_an_old_job_goes_on_for_a_try_that_attaches_after_a_release(tmp_path):
    scene = Scene(tmp_path)
    scene.skip_hours()
    scene.watcher.release()
    assert scene.let_pass(10, watched=False) is None
    cluster = SimpleNamespace(find=lambda *_: scene.job)
    scene.watcher = Watcher(Watch(scene.run.uri, 1, 2, 25), scene.run, cluster, len, clock=scene.clock)
    assert scene.let_pass(600) is None


def test_an_old_job_goes_on_while_an_earlier_watcher_still_renews(tmp_path):
    scene = Scene(tmp_path)
    scene.skip_hours()
    release(scene.run, WatcherLease(scene.run.store, 1))
    assert scene.let_pass(600) is None
    assert scene.let_pass(600, watched=False) <= 2 * 70


def test_an_old_job_keeps_a_short_orphan_timeout_and_outlives_it_while_watched(tmp_path):
    scene = Scene(tmp_path, orphan_timeout=40)
    scene.skip_hours()
    assert scene.let_pass(600) is None
    assert scene.let_pass(600, watched=False) <= 2 * 40 + 5


def test_the_end_of_an_old_job_is_noticed_at_the_next_poll(tmp_path):
    scene = Scene(tmp_path)
    scene.skip_hours()
    scene.run.journal.append_as(1, lambda _: Finished({}))
    scene.job, scene.clock.now = Job("SUCCEEDED"), scene.clock.now + 4
    assert scene.watcher.poll()


def test_a_long_history_is_read_with_many_requests_at_once(tmp_path):
    meeting, access = threading.Barrier(8, timeout=10), Tapped()
    chunks = Chunks(access.open(str(tmp_path)), 1, "metrics")
    for number in range(64):
        chunks.append(b"%d" % number)
    access.before = lambda *_: threading.current_thread() is not threading.main_thread() and meeting.wait()
    assert list(map(int, chunks.read_all())) == list(range(64))
