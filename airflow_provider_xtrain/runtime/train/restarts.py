"""Inside Ray Train's controller actor: finds out why workers failed, and lets Ray restart them or ends the training."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import ray.train

from ...run.outcome import Outcome, shorten
from ..common.actor_deaths import NODE_DEATH_WAIT, outcome_of_death
from ..common.nodes import get_all
from ..coordinator.messages import TrainController
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.resume import Resume
from ..ray_compat.core import remove_placement_groups_of
from ..ray_compat.train import ControllerEvents, call
from ..worker.context import AttemptContext
from ..worker.train_function import keep_artifacts

_CONNECTION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.I)


class TrainingEndedError(Exception):
    """Makes Ray end the training. Its argument is the `Outcome`."""


class Restarts(ControllerEvents):
    """The training is cancelled once `cancel_file` exists. The actor runs on the node that calls `fit()`."""

    def __init__(self, context: AttemptContext, cancel_file: Path) -> None:
        self._context = context
        self._cancel_file = cancel_file
        self._ranks: list[tuple[Any, str]] = []

    def on_start(self, run_id: str) -> None:
        controller = TrainController(ray.get_runtime_context().get_actor_id(), run_id)
        self._context.coordinator.call(Rendezvous.record_controller, self._context.trial, controller)

    def on_workers_created(self, ranks: list[tuple[Any, str]]) -> None:
        self._ranks = ranks
        self._context.coordinator.call(Rendezvous.record_placement, self._context.trial)

    def on_poll(self) -> None:
        if self._cancel_file.exists():
            if self._context.spec.keeps_artifacts:
                get_all([call(actor, keep_artifacts) for actor, _ in self._ranks], timeout=50)
            raise TrainingEndedError(Outcome("stopped", "the training was cancelled"))

    def on_resize(self) -> None:
        self._context.coordinator.call(Rendezvous.remove_workers, self._context.trial)
        self._ranks = []

    def on_failure(self, error: Exception, at_start: bool) -> None:
        coordinator, trial = self._context.coordinator, self._context.trial
        recorded, last_row = coordinator.call(Rendezvous.remove_workers, trial)
        outcome = replace(self._explain(error, at_start, recorded), step=last_row.step if last_row else None)
        for actor, _ in self._ranks:  # else Ray waits up to 30 s for ranks that are stuck in a collective
            ray.kill(actor)
        self._ranks = []
        # Elastic training would hold it while it waits for new nodes.
        remove_placement_groups_of(ray.get_runtime_context().get_actor_id())
        if coordinator.call(Resume.falls_back, trial):
            return
        is_restarted_by_tune = trial and not self._context.has_own_trainer
        if is_restarted_by_tune or not coordinator.call(Progress.request_restart, trial, outcome):
            raise TrainingEndedError(outcome)

    def _explain(self, error: Exception, at_start: bool, recorded: Outcome | None) -> Outcome:
        if isinstance(error, ray.train.PreemptionError):
            ranks = error.preemption_info.preempted_ranks
            return Outcome("preempted", f"the node of ranks {ranks} was drained", rank=min(ranks, default=None))
        if at_start:
            death = outcome_of_death(error)
            return replace(death, message=f"as the workers started, {death.message}")
        # A rank that reports a broken connection may only have lost a peer that died.
        lost_a_peer = recorded and (recorded.cause == "collective" or _CONNECTION_ERROR.search(recorded.message))
        if recorded is None or lost_a_peer:
            recorded = _first_death(self._ranks, NODE_DEATH_WAIT if lost_a_peer else 5) or recorded
        return recorded or outcome_of_ray_error(error)


def was_ended_on_purpose(error: BaseException) -> bool:
    """Whether `Restarts` made `trainer.fit()` raise this."""
    return isinstance(getattr(error, "controller_failure", error), TrainingEndedError)


def outcome_of_ray_error(error: BaseException) -> Outcome:
    """The outcome for an error that `trainer.fit()` has raised."""
    cause = getattr(error, "controller_failure", error)
    if isinstance(cause, TrainingEndedError):
        return cause.args[0]  # type: ignore[no-any-return]
    if "InsufficientClusterResources" in type(cause).__name__:
        return Outcome("unschedulable", str(error), permanent=True)
    if isinstance(error, (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)):
        return replace(outcome_of_death(error), message="Ray Train's controller died")
    return replace(Outcome.of(cause), cause="crashed", message=shorten(str(error), 2000))


def _first_death(ranks: list[tuple[Any, str]], timeout: float) -> Outcome | None:
    for rank, answer in enumerate(get_all([call(actor, os.getpid) for actor, _ in ranks], timeout)):
        if isinstance(answer, Exception) and not isinstance(answer, ray.exceptions.GetTimeoutError):
            return outcome_of_death(answer, rank, ranks[rank][1])
    return None
