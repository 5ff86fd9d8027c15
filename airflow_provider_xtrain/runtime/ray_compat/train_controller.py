"""All that we use of Ray Train's private parts. Importing this checks that they fit this Ray.

Ray starts a controller actor, and helper actors for clean-up, preemption, datasets, autoscaling and barriers. Each
is a process that imports Ray and often torch. The controller runs here instead, in the calling thread, and a helper
starts only if the training needs it.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import ray

from ...run.errors import InputError

try:
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
    from ray.train.v2._internal.execution import train_fn_utils
    from ray.train.v2._internal.execution.checkpoint.sync_actor import SynchronizationActor
    from ray.train.v2._internal.execution.controller.controller import TrainController
    from ray.train.v2._internal.execution.preemption import PreemptionWatcher
    from ray.train.v2._internal.execution.worker_group import WorkerGroup, state, worker_group

    _NEEDED = (
        train_fn_utils.set_train_fn_utils,
        TrainController._run_control_loop_iteration,
        TrainController.worker_group_cls,
        WorkerGroup._create_workers,
        state._shutdown_sync_actor,
        worker_group.SynchronizationActor,
    )
except (ImportError, AttributeError) as error:
    raise InputError(f"This provider does not fit Ray {ray.__version__} ({error}). Use Ray 2.58 to 2.61.") from None

_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the actor; its logic runs in a thread here
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each printed line twice
}
# These print tracebacks of Ray's and our plumbing, between which the user's own would be hard to find.
for _name in ("util", "callbacks.backend_setup", "execution.controller.controller"):
    logging.getLogger(f"ray.train.v2._internal.{_name}").disabled = True
_running: set[Any] = set()


class DiedAtStartError(Exception):
    """Its cause is the death of a worker. Ray would answer its own error for that by trying again for ever."""


class _Barrier:
    """Stands in for the actor behind `ray.train.collective`. The first rank to call starts it, and owns it."""

    def __init__(self, **options: Any) -> None:
        self._options = {**options, "name": f"xtrain-barrier-{uuid.uuid4().hex}", "get_if_exists": True}

    def remote(self, **arguments: Any) -> _Barrier:
        self._arguments = arguments
        return self

    @cached_property
    def broadcast_from_rank_zero(self) -> Any:
        self._actor = SynchronizationActor.options(**self._options).remote(**self._arguments)
        return self._actor.broadcast_from_rank_zero


worker_group.SynchronizationActor = SimpleNamespace(options=_Barrier)
state._shutdown_sync_actor = lambda _: None


def replace_function_utils(make: Callable[[Any], Any]) -> None:
    """In a worker: route `ray.train.report` and its kin through what `make` builds around Ray's own."""
    train_fn_utils.set_train_fn_utils(make(train_fn_utils.get_train_fn_utils()))


@dataclass
class Hooks:
    placed: Callable[[Any], None]
    """Given the placement group, once the cluster has granted it."""

    leaving: Callable[[list[tuple[Any, str]]], None]
    """Given each rank's actor and node, just before they are killed."""

    cancel: threading.Event = field(default_factory=threading.Event)


def fit(trainer: Any, hooks: Hooks) -> None:
    """`trainer.fit()`, with its controller in this thread."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.train").setLevel("WARNING")
    if ray.get_runtime_context().get_actor_id() is None:
        # Workers are handed the controller's actor, only for a call that we answer ourselves.
        type(ray.get_runtime_context()).current_actor = None

    def control(callbacks: list[Any], **arguments: Any) -> Any:
        needless = (PlacementGroupCleanerCallback,) + (() if trainer.datasets else (DatasetsCallback,))
        if not trainer.datasets and isinstance(trainer.scaling_config.num_workers, int):
            # The placement group tells the autoscaler all. Only elasticity and Ray Data need the coordinator.
            policy = arguments["scaling_policy"]
            policy._send_resource_request = policy._maybe_send_resource_request = lambda: None
            policy._cancel_resource_request = lambda: None
        return asyncio.run(_control(hooks, [one for one in callbacks if not isinstance(one, needless)], arguments))

    trainer._initialize_and_run_controller = control
    trainer.fit()


def withdraw_requests() -> None:
    """Before this process exits midway: else the autoscaler keeps nodes for it for three more minutes."""
    for controller in list(_running):
        controller._scaling_policy._cancel_resource_request()


async def _control(hooks: Hooks, callbacks: list[Any], arguments: dict[str, Any]) -> Any:
    controller = TrainController(callbacks=callbacks, **arguments)
    controller.worker_group_cls = _worker_group(hooks)
    _running.add(controller)
    try:
        while not controller.get_state().is_terminal():
            if hooks.cancel.is_set():
                if controller.get_worker_group():
                    controller._shutdown_worker_group()
                controller._scaling_policy._cancel_resource_request()
                return controller._build_result()
            await controller._run_control_loop_iteration()
        await controller.run()  # only its closing hooks are left
        return controller.get_result()
    finally:
        _running.discard(controller)


def _worker_group(hooks: Hooks) -> type:
    class Group(WorkerGroup):  # type: ignore[misc]
        _preemption: Any = None

        def _create_workers(self, num_workers: int, placement_group: Any, *rest: Any, **named: Any) -> Any:
            hooks.placed(placement_group)
            return super()._create_workers(num_workers, placement_group, *rest, **named)

        def _start(self) -> None:
            try:
                super()._start()
            except WorkerGroupStartupFailedError as error:
                raise DiedAtStartError from error.__cause__ or error
            ranks = defaultdict(list)
            for rank, worker in enumerate(self.get_workers()):
                ranks[worker.metadata.node_id].append(rank)
            actors = {rank: worker.actor for rank, worker in enumerate(self.get_workers())}
            self._preemption = PreemptionWatcher(ranks, poll_interval_s=1.0, worker_actors_by_rank=actors)

        def shutdown(self) -> None:
            if self._preemption:
                self._preemption._stop_event.set()
            try:
                hooks.leaving([(worker.actor, worker.metadata.node_id) for worker in self.get_workers()])
            finally:
                super().shutdown()

    return Group


def call(worker_actor: Any, function: Callable[[], Any]) -> Any:
    return worker_actor.execute.remote(function)
