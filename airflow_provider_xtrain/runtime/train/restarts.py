"""Inside Ray Train's controller actor: finds out why workers failed, and lets Ray restart them or ends the training."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import ray.train

from ...run.arguments.resources import resource_demand
from ...run.failures.outcome import Outcome, shorten
from ..common.actor_deaths import NODE_DEATH_WAIT, outcome_of_death
from ..common.nodes import get_all
from ..coordinator.health import Health
from ..coordinator.messages import RanksView, TrainController
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.resume import Resume
from ..ray_compat.core import remove_placement_groups_of
from ..ray_compat.train import ControllerEvents, call
from ..worker.context import AttemptContext
from ..worker.hang_report import stacks_of, with_hung_rank
from ..worker.placement import label_selector
from ..worker.train_function import keep_artifacts

_SHORTEST_TIMEOUT = 5.0
_SHORTEST_NCCL_TIMEOUT = 60.0
"""Seconds without progress after which the failure of a waiting rank is taken for its collective's time-out."""

_CONNECTION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.I)


class TrainingEndedError(Exception):
    """Makes Ray end the training. Its argument is the `Outcome`."""


class Restarts(ControllerEvents):
    """The training is cancelled once one of `cancel_files` exists. The actor is on the node that calls `fit()`."""

    def __init__(self, context: AttemptContext, cancel_files: list[Path]) -> None:
        self._context = context
        self._cancel_files = cancel_files
        self._ranks: list[tuple[Any, dict[str, str]]] = []

    def on_start(self, run_id: str) -> None:
        controller = TrainController(ray.get_runtime_context().get_actor_id(), run_id)
        self._context.coordinator.call(Rendezvous.record_controller, self._context.trial, controller)

    def label_selector(self, has_waited: bool) -> dict[str, str]:
        count, per_process = resource_demand(self._context.spec)
        return label_selector(self._context.coordinator, [per_process] * count, has_waited)

    def on_workers_created(self, ranks: list[tuple[Any, dict[str, str]]]) -> None:
        self._ranks = ranks
        self._context.coordinator.call(Rendezvous.record_placement, self._context.trial)

    def on_poll(self) -> None:
        if any(file.exists() for file in self._cancel_files):
            if self._context.spec.keeps_artifacts:
                get_all([call(actor, keep_artifacts) for actor, _ in self._ranks], timeout=50)
            raise TrainingEndedError(Outcome("stopped", "the training was cancelled"))

    def on_resize(self) -> None:
        self._context.coordinator.call(Rendezvous.remove_workers, self._context.trial)
        self._ranks = []

    def on_failure(self, error: Exception, at_start: bool) -> None:
        coordinator = self._context.coordinator
        trial = self._context.trial
        view = coordinator.call(Health.view, trial)
        recorded, last_row = coordinator.call(Rendezvous.remove_workers, trial)
        outcome = self._with_node(self._explain(error, at_start, recorded), view)
        outcome = replace(outcome, step=last_row.step if last_row else None)
        for actor, _ in self._ranks:  # else Ray waits up to 30 s for ranks that are stuck in a collective
            ray.kill(actor)
        self._ranks = []
        # Elastic training would hold its placement group while it waits for new nodes.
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
            death = _first_death(self._ranks, 1) or outcome_of_death(error)
            return replace(death, message=f"as the workers started, {death.message}")
        # A rank that reports a broken connection may only have lost a peer that died.
        lost_a_peer = recorded and (recorded.cause == "collective" or _CONNECTION_ERROR.search(recorded.message))
        if recorded is None or lost_a_peer:
            timeout = NODE_DEATH_WAIT if lost_a_peer else 5
            recorded = _first_death(self._ranks, timeout) or recorded
        return recorded or outcome_of_ray_error(error)

    def _with_node(self, outcome: Outcome, view: RanksView | None) -> Outcome:
        """A collective that times out fails the ranks that wait in it, so the rank that is missing is named."""
        if outcome.cause == "stall" or outcome.rank is None:
            return outcome
        if view and _has_timed_out(outcome, view):
            timed_out = replace(outcome, cause="collective", rank=None)
            return with_hung_rank(timed_out, view, stacks_of(view.locations))
        if outcome.cause == "collective":  # the rank that saw the error need not be its cause
            return outcome
        if view:
            return replace(outcome, node=view.locations[outcome.rank].described_node)
        if self._ranks:
            _, node = self._ranks[outcome.rank]
            return replace(outcome, node=node)
        return outcome


def _has_timed_out(outcome: Outcome, view: RanksView) -> bool:
    """NCCL ends a rank whose collective has timed out, and so that looks like a crash."""
    is_absent = len(view.waiting | view.returned) < len(view.locations)
    if outcome.rank not in view.waiting or not is_absent:
        return False
    if outcome.cause == "crashed":
        return view.silence > _SHORTEST_NCCL_TIMEOUT
    return outcome.cause == "collective" and view.silence > _SHORTEST_TIMEOUT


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


def _first_death(ranks: list[tuple[Any, dict[str, str]]], timeout: float) -> Outcome | None:
    answers = get_all([call(actor, os.getpid) for actor, _ in ranks], timeout)
    for rank, answer in enumerate(answers):
        if isinstance(answer, Exception) and not isinstance(answer, ray.exceptions.GetTimeoutError):
            return outcome_of_death(answer, rank, ranks[rank][1]["id"])
    return None
