"""Connects Tune's controller to the journal: records trials, limits them, and decides what follows a failure."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from ...run.arguments.resources import how_many_fit
from ...run.arguments.search_checks import MAX_TRIALS
from ...run.arguments.spec import Sweep
from ...run.errors import InputError
from ...run.failures.outcome import Outcome, first_line
from ...run.journal.folder import Run
from ...run.masking import mask_values
from ...run.values import Json
from ..common.actor_deaths import outcome_of_death
from ..coordinator.health import Health
from ..coordinator.messages import TrialStart
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.sweeps import Sweeps
from ..ray_compat.tune_controller import SweepInterrupted, TrialView, interrupting
from ..worker.context import AttemptContext
from ..worker.placement import label_selector
from . import snapshots
from .table import TrialTable
from .trial_runners import TrialFailedError


@dataclass
class JournalHooks:
    run: Run
    context: AttemptContext
    sweep: Sweep
    stop_criteria: Json
    max_concurrent: int | None
    seconds_left: float | None
    """What is left of `time_budget`. It counts from the start of this attempt's first trial."""

    table: TrialTable
    failures: dict[str, Outcome] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)
    """What each trial in `failures` raised."""

    finished: bool = False
    """Whether Tune ran out of trials, and was not stopped early."""

    _first_start: float | None = None
    restore_scheduler = staticmethod(snapshots.restore_scheduler)
    stored_configs = staticmethod(snapshots.stored_configs)

    def save_state(self, files: Iterable[Path], scheduler: Any, configs: Json) -> None:
        snapshots.save(self.run, self.context, files, scheduler, configs)

    def trial_statuses(self) -> dict[str, str]:
        return {trial.id: trial.status for trial in self.run.journal.read().trials.values()}

    def check_trial_count(self, created: int, planned: int) -> None:
        if created >= MAX_TRIALS or (self.seconds_left is None and planned > MAX_TRIALS):
            message = f"The sweep has more than {MAX_TRIALS:,} trials. Narrow the search space."
            raise SweepInterrupted(InputError(message))

    def max_running(self) -> int | None:
        spec = self.context.spec
        limits = [self.max_concurrent]
        if spec.num_workers:
            # One more trial than fits. While it waits it holds no CPU, and makes an autoscaler add nodes.
            limits.append(how_many_fit(spec, ray.cluster_resources()) + 1)
        return min(filter(None, limits), default=None)

    def is_budget_spent(self, created: int) -> bool:
        spent = time.monotonic() - (self._first_start or time.monotonic())
        return self.seconds_left is not None and (spent >= self.seconds_left or created >= MAX_TRIALS)

    @interrupting()
    def label_selector(self, bundles: list[dict[str, float]]) -> dict[str, str]:
        """A distributed trial's workers are placed by its trainer."""
        if self.context.spec.num_workers:
            return {}
        return label_selector(self.context.coordinator, bundles)

    @interrupting()
    def start_trial(self, trial: str, params: Json, seen: int, copies: tuple[str, str] | None) -> None:
        self.context.coordinator.call(Sweeps.start_trial, trial, TrialStart(mask_values(params), seen, copies))

    @interrupting()
    def actor_started(self, trial: str) -> None:
        """A distributed trial's actor tells the coordinator about its workers itself, here and when it stops."""
        self._first_start = self._first_start or time.monotonic()
        if not self.context.spec.num_workers:
            self.context.coordinator.call(Rendezvous.record_placement, trial)

    @interrupting()
    def actor_stopped(self, trial: str) -> None:
        if not self.context.spec.num_workers:
            self.context.coordinator.call(Rendezvous.remove_trial, trial)
            self._end_trainers_in(trial)

    @interrupting()
    def hold_checkpoints(self, paths: set[str]) -> None:
        self.context.coordinator.call(Sweeps.hold_checkpoints, paths)

    @interrupting()
    def should_restart(self, trial: str, exception: Exception) -> bool:
        """Whether `max_failures` allows a restart. If not, the failure is kept for `fail_trial`."""
        outcome = self._outcome_of(trial, exception)
        if outcome.cause in ("bad_input", "stopped"):
            raise SweepInterrupted(outcome)
        allowed = self.context.coordinator.call(Progress.request_restart, trial, outcome)
        if not allowed:
            self.failures[trial] = outcome
            self.errors[trial] = _as_ray_gives_it(exception, outcome)
        return allowed

    def fail_trial(self, trial: str) -> None:
        self.end_trial(trial, first_line(self.failures[trial].message))
        self.table.failed(trial, self.failures[trial])

    @interrupting()
    def end_trial(self, trial: str, error: str | None = None, stopped: bool = False) -> None:
        self.context.coordinator.call(Sweeps.end_trial, trial, error, stopped)

    @interrupting()
    def reset_trial(self, trial: str) -> None:
        self.context.coordinator.call(Sweeps.reset_trial, trial)

    def _outcome_of(self, trial: str, exception: Exception) -> Outcome:
        coordinator = self.context.coordinator
        view = coordinator.call(Health.view, trial)
        recorded, last_row = coordinator.call(Rendezvous.remove_trial, trial)
        if self.context.spec.num_workers:
            from ..train.workers import release_resources

            release_resources(coordinator, trial, was_killed=True)
        cause = getattr(exception, "cause", None) or exception
        if isinstance(cause, TrialFailedError):
            outcome: Outcome = cause.args[0]
        else:
            outcome = recorded or outcome_of_death(exception)
        if not self.context.spec.num_workers:
            node = view.locations[0].described_node if view else None
            outcome = replace(outcome, rank=None, node=node)
        return replace(outcome, step=last_row.step if last_row else outcome.step)

    def _end_trainers_in(self, trial: str) -> None:
        """The trial's process ends, and a trainer that its function has started would keep its resources."""
        coordinator = self.context.coordinator
        for trainer in coordinator.call(Rendezvous.trainers_in, trial):
            from ..train.workers import release_resources

            release_resources(coordinator, trainer, was_killed=True)
            coordinator.call(Rendezvous.remove_trial, trainer)

    def show(self, trials: Iterable[TrialView], final: bool = False) -> None:
        self.table.show(trials, final)


def _as_ray_gives_it(exception: Exception, outcome: Outcome) -> BaseException:
    """The user's own exception, as a `RayTaskError` of its class."""
    cause = getattr(exception, "cause", None)
    if not isinstance(cause, TrialFailedError) or len(cause.args) < 2:
        return exception
    error = ray.exceptions.RayTaskError("train", outcome.detail, cause.args[1].unwrap())
    return error.as_instanceof_cause()  # type: ignore[no-any-return]
