"""What we use of Ray Train's private parts: its controller's callbacks and its helper actors."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller.state import ReschedulingState, ResizingState, RestartingState
from ray.train.v2._internal.execution.preemption import PreemptionWatcher
from ray.train.v2._internal.util import construct_train_func

# These print tracebacks of Ray's and our own code, among which the user's would be hard to find.
for _name in ("util", "callbacks.backend_setup", "execution.callback_manager", "execution.controller.controller"):
    logging.getLogger(f"ray.train.v2._internal.{_name}").disabled = True


class ControllerEvents(ControllerCallback, WorkerGroupCallback):  # type: ignore[misc]
    """A callback that runs in Ray Train's controller actor. If one of these methods raises, the training ends."""

    _watcher: Any = None

    _scaling_config: Any = None
    _own_selector: Any = None

    def on_start(self, run_id: str) -> None:
        pass

    def label_selector(self, has_waited: bool) -> dict[str, str]:
        """What the next workers' nodes must match. `has_waited` says that the last ones found no room in time."""
        return {}

    def on_workers_created(self, ranks: list[tuple[Any, dict[str, str]]]) -> None:
        """Gets each rank's actor and its node's `id` and `host`, before the ranks connect to each other."""

    def on_poll(self) -> None:
        pass

    def on_resize(self) -> None:
        pass

    def on_failure(self, error: Exception, at_start: bool) -> None:
        """Ray starts new workers once this returns."""

    def after_controller_start(self, train_run_context: Any) -> None:
        self._scaling_config = train_run_context.scaling_config
        self._own_selector = self._scaling_config.label_selector
        self._select_nodes(has_waited=False)
        self.on_start(train_run_context.run_id)

    def before_init_train_context(self, workers: list[Any]) -> dict[str, Any]:
        nodes = [{"id": worker.metadata.node_id, "host": worker.metadata.hostname} for worker in workers]
        self.on_workers_created([(worker.actor, node) for worker, node in zip(workers, nodes, strict=True)])
        return {}

    def after_worker_group_start(self, worker_group: Any) -> None:
        """Ray would start an actor to watch for drained nodes, which slows each restart and logs a false error."""
        workers = worker_group.get_workers()
        ranks_by_node = defaultdict(list)
        for rank, worker in enumerate(workers):
            ranks_by_node[worker.metadata.node_id].append(rank)
        actors = {rank: worker.actor for rank, worker in enumerate(workers)}
        self._watcher = PreemptionWatcher(ranks_by_node, poll_interval_s=1.0, worker_actors_by_rank=actors)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        if self._watcher:
            self._watcher._stop_event.set()

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if current_state.is_terminal():
            return
        self.on_poll()
        if isinstance(current_state, ResizingState):
            self.on_resize()
        elif isinstance(current_state, (RestartingState, ReschedulingState)) and current_state is not previous_state:
            error = current_state.training_failed_error
            cause = getattr(error, "controller_failure", None)
            has_waited = isinstance(cause, WorkerGroupStartupTimeoutError)
            if isinstance(cause, WorkerGroupStartupFailedError):
                self.on_failure(cause.__cause__ or cause, at_start=True)
            elif not has_waited:
                self.on_failure(error, at_start=False)
            self._select_nodes(has_waited)

    def _select_nodes(self, has_waited: bool) -> None:
        """Ray reads the selector of its own copy of the `ScalingConfig` at each start of workers."""
        added = self.label_selector(has_waited)
        own = self._own_selector
        if isinstance(own, list):
            self._scaling_config.label_selector = [added | selector for selector in own]
        else:
            self._scaling_config.label_selector = (added | (own or {})) or None


def copy_of_trainer(trainer: Any, function: Callable[[], Any], run_config: Any) -> Any:
    """The same trainer, with another function and `RunConfig`, and a run id of its own."""
    copied = copy.copy(trainer)
    copied.train_loop_per_worker = function
    copied.run_config = run_config
    copied.train_run_context = replace(trainer.train_run_context, run_config=run_config, train_loop_config=None)
    _drop_helper_actors(copied)
    return copied


def with_one_config(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """As in Ray, a `train_loop_per_worker` gets the config only if it has a required parameter."""
    return lambda config: construct_train_func(function, config, nullcontext)()


def _drop_helper_actors(trainer: Any) -> None:
    """Ray's placement group cleaner is a detached actor, which stays for good if the job ends while it starts.

    The actor that hands out dataset shards is left out too, if there is no dataset.
    """
    unneeded = [PlacementGroupCleanerCallback]
    if not trainer.datasets:
        unneeded.append(DatasetsCallback)
    create_defaults = trainer._create_default_callbacks

    def create_needed() -> list[Any]:
        return [callback for callback in create_defaults() if not isinstance(callback, tuple(unneeded))]

    trainer._create_default_callbacks = create_needed


def call(worker_actor: Any, function: Callable[[], Any]) -> Any:
    return worker_actor.execute.remote(function)


def cancel_resource_request(run_id: str) -> None:
    """Cancel the autoscaler request of a controller that cannot do so itself. It does not wait for the answer."""
    get_or_create_autoscaling_coordinator().cancel_request.remote(requester_id=f"train-{run_id}")
