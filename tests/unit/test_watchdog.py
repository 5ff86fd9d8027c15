"""The limits inside a job, and the causes of deaths, judged without a cluster."""

from types import SimpleNamespace

import pytest
import ray

from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.runtime.common.actor_deaths import outcome_of_death
from airflow_provider_xtrain.runtime.controller import hangs, watchdog
from airflow_provider_xtrain.runtime.controller.gpu_metrics import metrics_of
from airflow_provider_xtrain.runtime.coordinator.messages import (
    JobProgress,
    RanksView,
    Silence,
    TrainController,
    WorkerLocation,
)
from airflow_provider_xtrain.runtime.ray_compat.core import ActorsPlacementGroup
from airflow_provider_xtrain.runtime.worker.stacks import RankStack

WEEK = 7 * 86400
DEMAND = 1, {"CPU": 1}


@pytest.fixture
def ended(monkeypatch):
    """Returns why workers with this silence are ended, if they are."""

    def check(silence, stall_timeout, stack=None, sends_status=True):
        view = RanksView("group", [WorkerLocation("node", 1, "file")], set(), {0} if sends_status else set(), set(), 0)
        recorded = []

        def call(method, *arguments):
            if method.__name__ == "record_hang":
                recorded.append(arguments[-1])
            return view

        monkeypatch.setattr(hangs, "stacks_of", lambda _: [stack or RankStack("the stack")])
        monkeypatch.setattr(hangs, "kill_all", lambda _: None)
        checker = hangs.Hangs(stall_timeout, SimpleNamespace(call=call))
        given_up = checker.check("", silence, 600) or checker.check("", silence, 600)
        return given_up or next(iter(recorded), None)

    return check


def test_by_default_only_workers_that_neither_progress_nor_work_are_ended(ended):
    assert ended(Silence(599, 599), "auto") is None
    assert ended(Silence(WEEK, 30), "auto") is None
    assert ended(Silence(601, 601), "auto").cause == "stall"


def test_native_code_that_computes_while_it_holds_the_gil_is_working(ended):
    assert ended(Silence(601, 601), "auto", RankStack("", is_busy=True), sends_status=False) is None
    assert ended(Silence(601, 601), "auto", RankStack(""), sends_status=False).rank == 0


def test_a_given_stall_timeout_ends_workers_that_only_work(ended):
    assert ended(Silence(91, 0), 90).cause == "stall"


def test_without_a_limit_a_week_of_silence_ends_nothing_and_shows_the_stacks_once(ended, capsys):
    assert ended(Silence(WEEK, WEEK), None) is None
    assert capsys.readouterr().out.count("the stack") == 1


def test_workers_that_are_still_starting_get_more_time_than_stall_timeout(ended):
    assert ended(Silence(200, 200, has_joined=False), 10) is None
    assert ended(Silence(400, 400, has_joined=False), 10).cause == "stall"


def test_only_the_workers_own_gpus_are_recorded():
    page = "".join(
        f'ray_node_{name}{{GpuDeviceName="H100",GpuIndex="{index}",ip="10.0.0.1"}} {value}\n'
        for index in (0, 1)
        for name, value in (("gpus_utilization", 90.0 + index), ("gram_used", 2.0), ("gram_available", 7.0))
    )
    location = WorkerLocation("node", 1, "file", gpu_ids=["1"], host="gpu-7")

    assert metrics_of([location], {"node": page}) == {"gpu_use/gpu-7:1": 91, "gpu_memory/gpu-7:1": 2 << 20}


def test_a_kill_by_rays_memory_monitor_is_out_of_memory():
    assert outcome_of_death(ray.exceptions.OutOfMemoryError("killed")).cause == "out_of_memory"


@pytest.mark.parametrize(("maker", "cause"), [("controller", None), ("another actor", "unschedulable")])
def test_workers_that_have_their_placement_group_are_starting_and_not_waiting(monkeypatch, tmp_path, maker, cause):
    status = JobProgress([], 9, DEMAND, {}, None, controllers={"": TrainController("controller", "run")})
    calls = []
    coordinator = SimpleNamespace(call=lambda method, *_: calls.append(method.__name__) or status)
    monkeypatch.setattr(watchdog, "draining_nodes", list)
    monkeypatch.setattr(watchdog, "placement_groups_of_actors", lambda: [ActorsPlacementGroup(maker, None, True)])
    monkeypatch.setattr(watchdog.Watchdog, "_shortage", lambda _: "")
    dog = watchdog.Watchdog(Spec("train:main", schedule_timeout=2), coordinator, tmp_path / "status")

    assert getattr(dog.check(), "cause", None) == cause
    assert ("record_placement" in calls) == (cause is None)
