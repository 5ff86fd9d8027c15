"""The limits inside a job, and the causes of deaths, judged without a cluster."""

import time
from types import SimpleNamespace

import pytest
import ray

from airflow_provider_xtrain.run.spec import Spec
from airflow_provider_xtrain.runtime.common.actor_deaths import outcome_of_death
from airflow_provider_xtrain.runtime.controller import watchdog
from airflow_provider_xtrain.runtime.coordinator.messages import JobProgress, TrainController, WorkerLocation
from airflow_provider_xtrain.runtime.ray_compat.core import ActorsPlacementGroup

WEEK = 7 * 86400


@pytest.fixture
def look(monkeypatch):
    monkeypatch.setattr(ray._private.state.state, "get_draining_nodes", dict)
    monkeypatch.setattr(watchdog.startup, "resume_gc", lambda: None)
    monkeypatch.setattr(watchdog, "_stacks", lambda _, kill: pytest.fail("killed") if kill else "the stacks")

    def twice(silence, places, **limits):
        dog = watchdog.Watchdog(
            Spec("train:main", **limits),
            SimpleNamespace(call=lambda *_: JobProgress([], 0, {"": (silence, places)}, 1)),
            lambda *_: None,
            lambda _: None,
        )
        dog.on_scheduling()
        return dog.check() or dog.check()

    return twice


def test_by_default_a_week_of_silence_ends_nothing_and_shows_the_stacks_once(look, capsys):
    assert look(WEEK, [WorkerLocation("node", 1, "file")]) is None
    assert capsys.readouterr().out.count("the stacks") == 1


def test_workers_that_are_still_starting_get_more_time_than_stall_timeout(look):
    assert look(200, [], stall_timeout=10) is None
    assert look(400, [], stall_timeout=10).cause == "stall"


def test_a_kill_by_rays_memory_monitor_is_out_of_memory():
    assert outcome_of_death(ray.exceptions.OutOfMemoryError("killed")).cause == "out_of_memory"


@pytest.mark.parametrize(("maker", "cause"), [("controller", None), ("another actor", "unschedulable")])
def test_workers_that_have_their_placement_group_are_starting_and_not_waiting(monkeypatch, maker, cause):
    status = JobProgress([], 9, {}, None, controllers={"": TrainController("controller", "run")})
    calls = []
    coordinator = SimpleNamespace(call=lambda method, *_: calls.append(method.__name__) or status)
    monkeypatch.setattr(watchdog, "draining_nodes", list)
    monkeypatch.setattr(watchdog, "placement_groups_of_actors", lambda: [ActorsPlacementGroup(maker, None, True)])
    monkeypatch.setattr(watchdog.Watchdog, "_shortage", lambda _: "")
    dog = watchdog.Watchdog(Spec("train:main", schedule_timeout=2), coordinator, lambda *_: None, lambda _: None)
    dog._scheduling_since = time.monotonic() - 9

    assert getattr(dog.check(), "cause", None) == cause
    assert ("record_placement" in calls) == (cause is None)
