"""When a job stops by itself."""

import time

import pytest

from airflow_provider_xtrain.run.leases.leases import RELEASE_GRACE, LeaseMonitor, WatcherLease
from airflow_provider_xtrain.run.store import Access
from tests.support.taps import Clock, Tapped


class Scene:
    def __init__(self, folder, orphan_timeout=600):
        self.access, self.clock = Tapped(), Clock()
        self.store = Access().open(str(folder))
        self.monitor = LeaseMonitor(self.access.open(str(folder)), 1, orphan_timeout, self.clock)

    def lease(self, seconds_left=None):
        return WatcherLease(self.store, 1, seconds_left and time.time() + seconds_left)

    def let_pass(self, seconds, renewing=None, every=5):
        """The first reason to stop within that time."""
        for _ in range(int(seconds / every)):
            if renewing:
                renewing.renew()
            reason = self.monitor.reason_to_stop()
            if reason:
                return reason
            self.clock.now += every
        return None


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def test_a_release_stops_the_job_after_the_grace(scene):
    scene.lease()
    trigger = scene.lease()
    assert not scene.let_pass(30, trigger)
    trigger.release()
    assert not scene.let_pass(RELEASE_GRACE)
    reason = scene.let_pass(10)
    assert (reason.cause, reason.watcher) == ("stopped", trigger.number)


def test_a_renewal_after_the_release_does_not_take_it_back(scene):
    lease = scene.lease()
    lease.release()
    lease.renew()
    assert scene.let_pass(30)


def test_the_next_try_attaching_within_the_grace_keeps_the_job(scene):
    scene.lease().release()
    assert not scene.let_pass(15)
    assert not scene.let_pass(100, scene.lease())


def test_a_late_on_kill_or_a_failover_does_not_stop_the_job(scene):
    old, new = scene.lease(), scene.lease()
    old.release()
    assert not scene.let_pass(100, new)
    assert not scene.let_pass(100)


def test_an_on_kill_that_makes_the_newest_mark_does_not_stop_the_job(scene):
    working = scene.lease()
    scene.lease().release()
    assert not scene.let_pass(100, working)
    working.release()
    assert scene.let_pass(45)


def test_a_late_on_kill_does_not_bring_back_an_old_trys_deadline(scene):
    working = scene.lease(seconds_left=5000)
    scene.lease(seconds_left=3).release()
    assert not scene.let_pass(100, working)


def test_the_deadline_holds_with_nobody_watching(scene):
    scene.lease(seconds_left=62)
    assert not scene.let_pass(60)
    assert "execution_timeout" in scene.let_pass(10).message


def test_a_later_try_brings_its_own_deadline(scene):
    scene.lease(seconds_left=30)
    assert not scene.let_pass(20)
    assert not scene.let_pass(100, scene.lease())


@pytest.mark.parametrize("ever_watched", [True, False])
def test_an_orphan_stops_at_its_timeout(scene, ever_watched):
    if ever_watched:
        scene.lease()
    assert not scene.let_pass(595)
    assert "orphan_timeout" in scene.let_pass(15).message


def test_a_storage_outage_is_not_taken_for_being_left_alone(tmp_path):
    scene = Scene(tmp_path, orphan_timeout=60)
    lease = scene.lease()
    assert not scene.let_pass(10, lease)
    scene.clock.now += 200
    assert not scene.let_pass(5)
    assert not scene.let_pass(100, lease)


def test_days_of_healthy_running_meet_no_limit_and_cost_two_reads_a_look(tmp_path):
    scene = Scene(tmp_path, orphan_timeout=6 * 3600)
    newest = [scene.lease() for _ in range(10)][-1]
    assert not scene.let_pass(5)
    scene.access.requests.clear()
    assert not scene.let_pass(10 * 86400, newest, every=7200)
    assert len(scene.access.requests) == 2 * 120


def test_a_new_watcher_goes_on_where_the_last_one_left_the_log(scene):
    first = scene.lease()
    first.log_chunk = 7
    first.renew()
    assert scene.lease().log_chunk == 7


def test_a_lease_that_only_releases_the_job_never_supersedes_its_watcher(tmp_path):
    scene = Scene(tmp_path)
    watcher = scene.lease()
    WatcherLease(scene.store, 1, released=True)
    assert not watcher.is_superseded()
