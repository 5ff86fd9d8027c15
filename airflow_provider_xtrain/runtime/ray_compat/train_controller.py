"""Runs Ray Train's controller in the calling thread, without the helper actors that it does not need.

Ray starts a controller actor, and helper actors for clean-up, preemption, datasets, autoscaling and barriers. Each
is a process that imports Ray and often torch. Leaving them out makes starts and restarts faster.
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
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution import train_fn_utils
from ray.train.v2._internal.execution.checkpoint.sync_actor import SynchronizationActor
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2._internal.execution.preemption import PreemptionWatcher
from ray.train.v2._internal.execution.worker_group import WorkerGroup, state, worker_group

_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # no actor for it: the watcher runs in a thread here
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each printed line twice
}
# These print tracebacks of Ray's and our own code, among which the user's would be hard to find.
for _name in ("util", "callbacks.backend_setup", "execution.controller.controller"):
    logging.getLogger(f"ray.train.v2._internal.{_name}").disabled = True
_running: set[Any] = set()


class DiedAtStartError(Exception):
    """A worker died while starting. This replaces Ray's own error, which Ray would retry for ever."""


class _Barrier:
    """Replaces the actor behind `ray.train.collective`. The first rank to call starts it, and owns it."""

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
    """In a worker: replace Ray's `TrainFnUtils` with what `make` builds around it."""
    train_fn_utils.set_train_fn_utils(make(train_fn_utils.get_train_fn_utils()))


@dataclass
class Hooks:
    placed: Callable[[Any], None]
    """Called with the placement group, once the cluster has granted it."""

    before_shutdown: Callable[[list[tuple[Any, str]]], None]
    """Called with each rank's actor and node, just before they are killed."""

    cancel: threading.Event = field(default_factory=threading.Event)


def fit(trainer: Any, hooks: Hooks) -> None:
    """`trainer.fit()`, with its controller in this thread."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.train").setLevel("WARNING")
    if ray.get_runtime_context().get_actor_id() is None:
        # Ray hands workers the controller's actor handle, for one call that our `TrainFnUtils` answers itself.
        type(ray.get_runtime_context()).current_actor = None

    def control(callbacks: list[Any], **arguments: Any) -> Any:
        unneeded = (PlacementGroupCleanerCallback,) + (() if trainer.datasets else (DatasetsCallback,))
        if not trainer.datasets and isinstance(trainer.scaling_config.num_workers, int):
            # The placement group is enough for the autoscaler. Only elastic training and Ray Data need these requests.
            policy = arguments["scaling_policy"]
            policy._send_resource_request = policy._maybe_send_resource_request = lambda: None
            policy._cancel_resource_request = lambda: None
        return asyncio.run(_control(hooks, [one for one in callbacks if not isinstance(one, unneeded)], arguments))

    trainer._initialize_and_run_controller = control
    trainer.fit()


def cancel_resource_requests() -> None:
    """Call this before exiting in mid-training. Otherwise the autoscaler keeps the nodes for three more minutes."""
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
        await controller.run()  # the state is terminal, so this only runs the shutdown hooks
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
                hooks.before_shutdown([(worker.actor, worker.metadata.node_id) for worker in self.get_workers()])
            finally:
                super().shutdown()

    return Group


def call(worker_actor: Any, function: Callable[[], Any]) -> Any:
    return worker_actor.execute.remote(function)
