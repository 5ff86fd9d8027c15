"""Tune's controller, kept in step with the journal. All that we override of it is private to Ray, and is here.

Three rules make a restore lossless. A trial starts only after a snapshot knows it. A trial commits each result
before Tune hears it, and after a restore repeats those that the snapshot had not heard. And Tune never saves or
restores a trial itself, so a snapshot taken between two steps holds no half-made decision.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import ray
import ray.tune.tune
from ray.train._internal.session import _TrainingResult
from ray.tune import Checkpoint, ResumeConfig
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.experiment.config_parser import _make_parser
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator, basic_variant

from ...run.errors import InputError
from ...run.folder import Run
from ...run.outcome import Outcome
from ...run.search_checks import MAX_TRIALS
from ...run.spec import Sweep
from ...run.values import Json, merge, plain
from ..common.actor_deaths import outcome_of_death
from ..common.resources import how_many_fit
from ..coordinator.sweeps import TrialStart
from ..tune import snapshots
from ..tune.table import TrialTable
from ..tune.trial import CHECKPOINT_KEY
from ..tune.trial_runners import TrialFailedError
from ..worker.context import AttemptContext

SNAPSHOT_AT_LEAST_EVERY = 60.0
_RESUME = ResumeConfig.ResumeType


class SweepInterrupted(BaseException):
    """Ends the sweep as it stands. Not an `Exception`, which Tune would answer by starting over or outcome trials."""

    def __init__(self, error: BaseException | Outcome | None = None) -> None:
        self.outcome = Outcome.of(error) if isinstance(error, BaseException) else error


@dataclass
class Context:
    run: Run
    brief: AttemptContext
    sweep: Sweep
    stop: Json
    most_concurrent: int | None
    seconds_left: float | None
    """Of `time_budget`, counted from the start of this attempt's first trial."""

    failures: dict[str, Outcome] = field(default_factory=dict)
    finished: bool = False


def install(context: Context) -> None:
    if missing := [name for name in _OVERRIDDEN.split() if not hasattr(TuneController, name)]:
        raise InputError(f"This provider does not fit Ray {ray.__version__} (no {missing[0]}). Use Ray 2.58 to 2.61.")
    Controller.context = context
    ray.tune.tune.TuneController = Controller
    basic_variant._make_parser = _portable_parser


def _portable_parser() -> Any:
    """Ray pickles it with the searcher. argparse's own holds a local function, whose bytecode fits one Python."""
    parser = _make_parser()
    parser.register("type", None, str)
    return parser


_OVERRIDDEN = """
    _actor_started _maybe_add_actors _maybe_update_trial_queue _process_trial_failure _process_trial_result
    _requeue_restored_trials _schedule_trial_pause _schedule_trial_restore _schedule_trial_save _schedule_trial_stop
    _stop_experiment_if_needed
"""


class Controller(TuneController):  # type: ignore[misc]
    context: ClassVar[Context]
    _max_pending_trials: int

    def __init__(self, **options: Any) -> None:
        self._saved_configs: dict[str, str] = {}
        self._eventful = False
        self._heard_news = False
        self._saved_at = self._saving_took = 0.0
        self._first_start: float | None = None
        self._leaving: dict[Any, float] = {}
        self._progress = TrialTable(self.context.brief.spec)
        super().__init__(**options)

    # Snapshots

    def __getstate__(self) -> Json:
        return {}  # only settings and counters, which each attempt takes afresh

    def __setstate__(self, state: Json) -> None:
        pass

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        if force:  # Tune's last act, which needs its own files in place
            super().checkpoint(force, wait)
            self.context.finished = self.is_finished()
            self._progress.show(self._trials, final=True)
            return
        age = time.monotonic() - self._saved_at
        if (self._eventful and age > max(2, 50 * self._saving_took)) or (
            self._heard_news and age > SNAPSHOT_AT_LEAST_EVERY
        ):
            self._snapshot()

    def _snapshot(self) -> None:
        began = time.monotonic()
        with _interrupting():
            self.save_to_dir()
            files = Path(self._storage.experiment_driver_staging_path).glob(f"*{self._session_str}*")
            configs = {trial.trial_id: trial.experiment_tag for trial in self._trials}
            snapshots.save(
                self.context.run, self.context.brief, filter(Path.is_file, files), self._scheduler_alg, configs
            )
        self._saved_configs, self._eventful, self._heard_news = configs, False, False
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - began

    # Restoring

    def resume(self, resume_config: Any) -> None:
        with _interrupting():
            super().resume(resume_config)
            self.update_max_pending_trials()
            self._hold_what_pbt_may_copy()

    def _requeue_restored_trials(self, trials: list[Any], resume_config: Any) -> None:
        """The journal is newer than any snapshot, so it says which trials failed."""
        records = self.context.run.journal.read().trials
        revived, failed = [], []
        for trial in sorted(trials, key=lambda trial: int(trial.experiment_tag.split("@")[0].split("_")[0])):
            status = records[trial.trial_id].status if trial.trial_id in records else None
            heard_of_error = trial.status == Trial.ERROR or (status == "errored" and trial.is_finished())
            interrupted = status == "running" and trial.status != Trial.TERMINATED
            if interrupted and resume_config.unfinished == _RESUME.SKIP:
                self._ask("end", trial.trial_id, "interrupted, and resume_unfinished is False")
                gives_up = True
            else:
                gives_up = status == "errored" and resume_config.errored == _RESUME.SKIP
            if status == "errored" and resume_config.errored == _RESUME.RESTART:
                self._ask("reset", trial.trial_id)
                trial.run_metadata = trial.reset().run_metadata  # Ray's own restart would change the trial's id
            if gives_up and not heard_of_error:
                failed.append(trial)
            elif heard_of_error and not gives_up:
                revived.append(trial)
            if trial in revived[-1:] or trial.status == Trial.RUNNING:
                trial.set_status(Trial.PENDING)
            self._add_restored(trial)
        by_id = {trial.trial_id: trial for trial in trials}
        snapshots.restore_scheduler(self._scheduler_alg, Path(self._storage.experiment_fs_path), by_id)
        for trial in revived:
            self._scheduler_alg.on_trial_add(self._wrapped(), trial)
        for trial in failed:
            self._scheduler_alg.on_trial_error(self, trial)
            self._search_alg.on_trial_complete(trial.trial_id, error=True)
            self._set_trial_status(trial, Trial.ERROR)

    def _add_restored(self, trial: Any) -> None:
        mutated = _plain_leaves(trial.config) if "@perturbed" in trial.experiment_tag else {}
        self.add_trial(trial)  # makes the space's objects afresh, and with that would undo PBT's changes
        trial.set_config(merge(trial.config, mutated))

    def add_trial(self, trial: Any) -> None:
        """A restored searcher hands out the settings of the attempt that saved it."""
        if len(self._trials) >= MAX_TRIALS or (
            self.context.seconds_left is None and self._search_alg.total_samples > MAX_TRIALS
        ):
            raise SweepInterrupted(
                InputError(f"The sweep has more than {MAX_TRIALS:,} trials. Narrow the search space.")
            )
        trial.storage, name = copy.copy(self._storage), trial.storage.trial_dir_name
        trial.storage.trial_dir_name = name
        trial.stopping_criterion = self.context.stop
        super().add_trial(trial)

    # Starting trials

    def _room(self) -> int | None:
        """How many trials may run at once."""
        spec, limits = self.context.brief.spec, [self.context.most_concurrent]
        if spec.num_workers:  # one more than fit: its waiting tells an autoscaler to grow, and it holds no CPU
            limits.append(how_many_fit(spec, ray.cluster_resources()) + 1)
        return min(filter(None, limits), default=None)

    def _maybe_update_trial_queue(self) -> None:
        """A searcher that learns is asked only when there is room, so that it knows all it can."""
        if isinstance(self._search_alg, BasicVariantGenerator) or (room := self._room()) is None:
            super()._maybe_update_trial_queue()
        elif len(self._pending_trials) + len(self._running_trials) < room:
            self._max_pending_trials = room - len(self._running_trials)
            super()._maybe_update_trial_queue()

    def _maybe_add_actors(self) -> None:
        """Ray limits only the trials that it creates. After a restore it would start all the others at once."""
        now = time.monotonic()
        self._leaving = {one: at for one, at in self._leaving.items() if one in self._stopping_actors and now - at < 60}
        room, usual = self._room(), self._max_pending_trials
        if self._leaving or (room is not None and len(self._trial_to_actor) >= room):
            return
        if room is not None:  # the scheduler's choice comes on top of this
            self._max_pending_trials = min(
                usual, self._actor_manager.num_pending_actors + room - len(self._trial_to_actor) - 1
            )
        super()._maybe_add_actors()
        self._max_pending_trials = usual

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        trial = self._actor_to_trial[tracked_actor]
        self._admit(trial)
        self._first_start = self._first_start or time.monotonic()
        if not self.context.brief.spec.num_workers:
            self._ask("placed", trial.trial_id)
        super()._actor_started(tracked_actor, log)

    def _admit(self, trial: Any) -> None:
        pointer = trial.checkpoint and _pointed_at(trial.checkpoint)
        copies = pointer if pointer and pointer[0] != trial.trial_id else None
        if copies or self._saved_configs.get(trial.trial_id) != trial.experiment_tag:
            self._snapshot()
        heard = trial.run_metadata.last_result.get("training_iteration", 0)
        self._ask("admit", trial.trial_id, TrialStart(plain(trial.config), heard, copies))

    # Checkpoints: Tune holds only the name of each, for PBT to choose from.

    def _process_trial_result(self, trial: Any, result: Json) -> Any:
        if path := result.pop(CHECKPOINT_KEY, None):
            pointer = _TrainingResult(Checkpoint(f"/{trial.trial_id}/{path}"), {})
            trial.run_metadata.checkpoint_manager._latest_checkpoint_result = pointer
        result.setdefault("config", trial.config)
        self._heard_news = True
        decision = super()._process_trial_result(trial, result)
        self._hold_what_pbt_may_copy()  # before the trial goes on, and retention with it
        return decision

    def _hold_what_pbt_may_copy(self) -> None:
        if isinstance(self._scheduler_alg, PopulationBasedTraining):
            offered = [state.last_checkpoint for state in self._scheduler_alg._trial_state.values()]
            taken = [trial.checkpoint for trial in self._live_trials]
            self._ask("hold", {_pointed_at(one)[1] for one in offered + taken if one})

    def _schedule_trial_save(self, trial: Any, result: Any = None) -> Any:
        return trial.checkpoint

    def _schedule_trial_restore(self, trial: Any) -> bool:
        return False

    def _schedule_trial_pause(self, trial: Any, should_checkpoint: bool = True) -> None:
        self._await_leaving(trial)
        super()._schedule_trial_pause(trial, should_checkpoint=False)

    def _await_leaving(self, trial: Any) -> None:
        """A trial that will run again must not overlap its own last process."""
        if trial in self._trial_to_actor:
            self._leaving[self._trial_to_actor[trial]] = time.monotonic()

    # Outcome trials

    def _schedule_trial_stop(self, trial: Any, exception: Exception | None = None) -> None:
        self._eventful = True
        trial.run_metadata.invalidate_cache()
        super()._schedule_trial_stop(trial, exception)
        if not self.context.brief.spec.num_workers:  # workers are dismissed by those who run them
            self._ask("vacate", trial.trial_id)

    def stop_trial(self, trial: Any) -> None:
        if not trial.is_finished():
            self._ask("end", trial.trial_id)
        super().stop_trial(trial)

    def _process_trial_failure(self, trial: Any, exception: Exception) -> None:
        outcome = self._explain(trial, exception)
        if outcome.cause in ("bad_input", "stopped"):
            raise SweepInterrupted(outcome)
        if restarts := self._ask("restart", trial.trial_id, outcome):
            self._await_leaving(trial)
        else:
            self._admit(trial)  # its process may have died before it could start
            self.context.failures[trial.trial_id] = outcome
            self._ask("end", trial.trial_id, outcome.message.strip().splitlines()[0][:300])
            self._progress.failed(trial.trial_id, outcome)
        trial.max_failures = -1 if restarts else 0
        trial.run_metadata.num_failures += 1
        with self._keeping_error_from_optuna():
            super()._process_trial_failure(trial, exception)
        if not restarts and self.context.sweep.fail_fast:
            self._snapshot()
            raise SweepInterrupted

    def _explain(self, trial: Any, exception: Exception) -> Outcome:
        reservation = self._ask("reservation", trial.trial_id)
        recorded, last_row = self._ask("dismiss", trial.trial_id)
        self._ask("vacate", trial.trial_id)
        if reservation:  # a trial that was killed leaves its workers' resources taken
            ray.util.remove_placement_group(reservation)
        cause = getattr(exception, "cause", None) or exception
        outcome: Outcome = (
            cause.args[0] if isinstance(cause, TrialFailedError) else recorded or outcome_of_death(exception)
        )
        rank = outcome.rank if self.context.brief.spec.num_workers else None
        return replace(outcome, rank=rank, step=last_row.step if last_row else outcome.step)

    @contextmanager
    def _keeping_error_from_optuna(self) -> Iterator[None]:
        """Told once that a trial failed, Optuna would ignore the result that a retry gets from it."""
        searcher = getattr(self._search_alg, "searcher", None)
        hide = type(searcher).__name__ == "OptunaSearch" and self.context.sweep.errored_trials != "ignore"
        if hide:
            self._search_alg.on_trial_complete = lambda *_, **__: None
        try:
            yield
        finally:
            if hide:
                del self._search_alg.on_trial_complete

    def _stop_experiment_if_needed(self) -> None:
        self._progress.show(self._trials)
        left, spent = self.context.seconds_left, time.monotonic() - (self._first_start or time.monotonic())
        out_of_time = left is not None and (spent >= left or len(self._trials) >= MAX_TRIALS)
        if out_of_time or self._stopper.stop_all():
            records = self.context.run.journal.read().trials
            for record in [record for record in records.values() if record.status == "running"]:
                self._ask("end", record.id)
            self.request_stop_experiment()
            super()._stop_experiment_if_needed()
            self._search_alg.is_finished = lambda: True

    def _ask(self, method: str, *arguments: Any) -> Any:
        with _interrupting():
            return self.context.brief.ask(method, *arguments)


@contextmanager
def _interrupting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SweepInterrupted(error) from error


def _pointed_at(pointer: Any) -> tuple[str, str]:
    """The trial, and the path of its checkpoint."""
    trial, _, path = pointer.path.lstrip("/").partition("/")
    return trial, path


def _plain_leaves(config: Json) -> Json:
    leaves = {key: _plain_leaves(value) if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in leaves.items() if isinstance(value, (dict, bool, int, float, str))}
