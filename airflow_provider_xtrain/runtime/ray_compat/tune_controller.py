"""A subclass of Tune's controller that can be restored without losing or repeating a result.

It keeps three rules:

1. A trial starts only after a snapshot of Tune's state contains it.
2. A trial commits each result before Tune sees it. After a restore, it replays those that the snapshot lacks.
3. Tune never saves or restores a trial's checkpoint itself, so no snapshot holds a half-made decision.
"""

import copy
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import ray.tune.tune
from ray.train._internal.session import _TrainingResult
from ray.tune import Checkpoint, PlacementGroupFactory, ResumeConfig
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.experiment.config_parser import _make_parser
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator, SearchGenerator, basic_variant
from ray.tune.search.variant_generator import _count_spec_samples

from ...run.arguments.spec import Sweep
from ...run.errors import InputError
from ...run.failures.outcome import Outcome
from ...run.values import Json, plain
from .trainables import CHECKPOINT_KEY
from .trial_configs import config_that_ran

SNAPSHOT_AT_LEAST_EVERY = 60.0
_RESUME = ResumeConfig.ResumeType


class SweepInterrupted(BaseException):
    """Ends the sweep as it is. Tune would answer an `Exception` by starting over or by ending trials."""

    def __init__(self, error: BaseException | Outcome | None = None) -> None:
        self.error = error if isinstance(error, BaseException) else None
        self.outcome = Outcome.of(error) if isinstance(error, BaseException) else error


class TrialView(NamedTuple):
    id: str
    status: str
    config: Json
    last_result: Json


class SweepHooks(Protocol):
    """What the controller asks of the rest of the job. `JournalHooks` in tune/hooks.py implements them."""

    sweep: Sweep
    stop_criteria: Json
    finished: bool

    def save_state(self, files: Iterable[Path], scheduler: Any, configs: Json) -> None: ...
    def stored_configs(self, folder: Path) -> Json: ...
    def restore_scheduler(self, scheduler: Any, folder: Path, trials: Mapping[str, Any]) -> None: ...
    def trial_statuses(self) -> dict[str, str]: ...
    def check_trial_count(self, created: int, planned: int) -> None: ...
    def max_running(self) -> int | None: ...
    def is_budget_spent(self, created: int) -> bool: ...
    def label_selector(self, bundles: list[dict[str, float]]) -> dict[str, str]: ...
    def start_trial(self, trial: str, params: Json, seen: int, copies: tuple[str, str] | None) -> None: ...
    def actor_started(self, trial: str) -> None: ...
    def actor_stopped(self, trial: str) -> None: ...
    def hold_checkpoints(self, paths: set[str]) -> None: ...
    def should_restart(self, trial: str, exception: Exception) -> bool: ...
    def fail_trial(self, trial: str) -> None: ...
    def end_trial(self, trial: str, error: str | None = None, stopped: bool = False) -> None: ...
    def reset_trial(self, trial: str) -> None: ...
    def show(self, trials: Iterable[TrialView], final: bool = False) -> None: ...


@contextmanager
def installed(hooks: SweepHooks) -> Iterator[list[Any]]:
    """Make `tune.run` use our controller. Yields a list that has Tune's `Trial` objects afterwards."""
    Controller.hooks = hooks
    Controller.latest = None
    ray.tune.tune.TuneController = Controller
    basic_variant._make_parser = _portable_parser
    trials: list[Any] = []
    try:
        yield trials
    except SweepInterrupted as interruption:
        if Controller.latest and not interruption.outcome:  # Tune ends its trials only after an `Exception`
            Controller.latest.cleanup()
        raise
    finally:
        if Controller.latest:
            trials += Controller.latest._trials


def _portable_parser() -> Any:
    """Ray pickles this parser with the searcher. Its default type is a local function, tied to one Python version."""
    parser = _make_parser()
    parser.register("type", None, str)
    return parser


class Controller(TuneController):  # type: ignore[misc]
    hooks: ClassVar[SweepHooks]
    latest: ClassVar[Any] = None
    _max_pending_trials: int

    def __init__(self, **options: Any) -> None:
        self._saved_tags: dict[str, str] = {}
        self._trial_has_stopped = False
        self._has_new_results = self._is_ending = False
        self._saved_at = self._saving_took = 0.0
        self._old_actors: dict[Any, float] = {}
        self._requested_selectors: dict[str, dict[str, str]] = {}
        # Ray names the folder for the searcher's state by the sweep's name and the second, which jobs can share.
        options["storage"]._timestamp += f"-{uuid.uuid4().hex[:8]}"
        super().__init__(**options)
        Controller.latest = self

    # Snapshots

    def __getstate__(self) -> Json:
        return {}  # Tune's state here is only settings and counters, which each attempt sets anew

    def __setstate__(self, state: Json) -> None:
        pass

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        if force:  # only at the end of the sweep, when Tune needs its own files to build its result
            super().checkpoint(force, wait)
            self.hooks.finished = self.is_finished()
            self.hooks.show(map(_view, self._trials), final=True)
            return
        age = time.monotonic() - self._saved_at
        is_due_for_stop = self._trial_has_stopped and age > max(2, 50 * self._saving_took)
        is_due_for_results = self._has_new_results and age > SNAPSHOT_AT_LEAST_EVERY
        if is_due_for_stop or is_due_for_results:
            self._snapshot()

    def _snapshot(self) -> None:
        if self._is_ending:
            return
        began = time.monotonic()
        with interrupting():
            self.save_to_dir()
            files = Path(self._storage.experiment_driver_staging_path).glob(f"*{self._session_str}*")
            tags = {trial.trial_id: trial.experiment_tag for trial in self._trials}
            configs = {trial.trial_id: trial._Trial__unresolved_config for trial in self._trials}
            self.hooks.save_state(filter(Path.is_file, files), self._scheduler_alg, configs)
        self._saved_tags = tags
        self._trial_has_stopped = self._has_new_results = False
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - began

    # Restoring

    def resume(self, resume_config: Any) -> None:
        with interrupting():
            super().resume(resume_config)
            _raise_num_samples(self._search_alg, self.hooks.sweep.num_samples)
            self.update_max_pending_trials()
            self._hold_what_pbt_may_copy()

    def _restore_trials(self, experiment_state: Json) -> Any:
        """Ray would go back to the first attempt's folder, and prefer a state there that was never committed."""
        timestamp = self._storage._timestamp
        trials = super()._restore_trials(experiment_state)
        self._storage._timestamp = timestamp
        return trials

    def _requeue_restored_trials(self, trials: list[Any], resume_config: Any) -> None:
        """The journal is newer than any snapshot, so it says which trials failed."""
        statuses = self.hooks.trial_statuses()
        folder = Path(self._storage.experiment_fs_path)
        configs = self.hooks.stored_configs(folder)
        resumed = []
        failed = []
        for trial in sorted(trials, key=_creation_number):
            status = statuses.get(trial.trial_id)
            tune_saw_error = trial.status == Trial.ERROR or (status == "errored" and trial.is_finished())
            interrupted = status == "running" and trial.status != Trial.TERMINATED
            if interrupted and resume_config.unfinished == _RESUME.SKIP:
                self.hooks.end_trial(trial.trial_id, "interrupted, and resume_unfinished is False")
                gives_up = True
            else:
                gives_up = status == "errored" and resume_config.errored == _RESUME.SKIP
            if status == "errored" and resume_config.errored == _RESUME.RESTART:
                self.hooks.reset_trial(trial.trial_id)
                trial.run_metadata = trial.reset().run_metadata  # Ray's own restart would change the trial's id
            if gives_up and not tune_saw_error:
                failed.append(trial)
            resumes_after_error = tune_saw_error and not gives_up
            if resumes_after_error:
                resumed.append(trial)
            if resumes_after_error or trial.status == Trial.RUNNING:
                trial.set_status(Trial.PENDING)
            self._add_restored(trial, configs.get(trial.trial_id))
        by_id = {trial.trial_id: trial for trial in trials}
        self.hooks.restore_scheduler(self._scheduler_alg, folder, by_id)
        for trial in resumed:
            self._scheduler_alg.on_trial_add(self._wrapped(), trial)
        for trial in failed:
            self._scheduler_alg.on_trial_error(self, trial)
            self._search_alg.on_trial_complete(trial.trial_id, error=True)
            self._set_trial_status(trial, Trial.ERROR)

    def _add_restored(self, trial: Any, drawn_config: Json | None) -> None:
        stored = trial.config
        if drawn_config is not None:
            trial.config = trial._Trial__unresolved_config = drawn_config
        self.add_trial(trial)
        trial.set_config(config_that_ran(trial, stored, self._placeholder_resolvers))
        trial.create_placement_group_factory()
        trial.init_local_path()

    def add_trial(self, trial: Any) -> None:
        """A restored searcher gives trials the storage and limits of the attempt that saved it. Replace those."""
        self.hooks.check_trial_count(len(self._trials), self._search_alg.total_samples)
        name = trial.storage.trial_dir_name
        trial.storage = copy.copy(self._storage)
        trial.storage.trial_dir_name = name
        trial.stopping_criterion = self.hooks.stop_criteria
        super().add_trial(trial)

    # Starting trials

    def _maybe_update_trial_queue(self) -> None:
        """Ask an adaptive searcher for a trial only when that can start, so that it has seen the most results."""
        is_adaptive = not isinstance(self._search_alg, BasicVariantGenerator)
        limit = self.hooks.max_running() if is_adaptive else None
        if limit is None:
            super()._maybe_update_trial_queue()
        elif len(self._pending_trials) + len(self._running_trials) < limit:
            self._max_pending_trials = limit - len(self._running_trials)
            super()._maybe_update_trial_queue()

    def _maybe_add_actors(self) -> None:
        """Ray limits only the trials that it creates. After a restore it would start all the others at once."""
        now = time.monotonic()
        self._old_actors = {
            actor: since
            for actor, since in self._old_actors.items()
            if actor in self._stopping_actors and now - since < 60
        }
        limit = self.hooks.max_running()
        usual = self._max_pending_trials
        if self._old_actors or (limit is not None and len(self._trial_to_actor) >= limit):
            return
        if limit is not None:  # Tune also starts the one trial that the scheduler chooses, hence the - 1
            room = limit - len(self._trial_to_actor) - 1
            self._max_pending_trials = min(usual, self._actor_manager.num_pending_actors + room)
        super()._maybe_add_actors()
        self._max_pending_trials = usual

    def _schedule_trial_actor(self, trial: Any) -> None:
        """Adds the label selector for this request only, so that no snapshot has it."""
        own = trial.placement_group_factory
        selector = self.hooks.label_selector(own.bundles)
        self._requested_selectors[trial.trial_id] = selector
        if selector:
            bundles = [{}] * own.head_bundle_is_empty + own.bundles
            selectors = [selector] * len(own.bundles)
            trial.placement_group_factory = PlacementGroupFactory(
                bundles, own.strategy, bundle_label_selector=selectors
            )
        try:
            super()._schedule_trial_actor(trial)
        finally:
            trial.placement_group_factory = own

    def _renew_waiting_requests(self) -> None:
        """Trials that asked for resources before a node was left out would each land on it, as it is always free."""
        for trial in self._pending_trials & self._trial_to_actor.keys():
            selector = self.hooks.label_selector(trial.placement_group_factory.bundles)
            if selector != self._requested_selectors[trial.trial_id]:
                actor = self._trial_to_actor.pop(trial)
                del self._actor_to_trial[actor]
                self._remove_actor(actor)
                self._schedule_trial_actor(trial)

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        trial = self._actor_to_trial[tracked_actor]
        self._register(trial)
        self.hooks.actor_started(trial.trial_id)
        super()._actor_started(tracked_actor, log)

    def _register(self, trial: Any) -> None:
        pointer = trial.checkpoint and _trial_and_path(trial.checkpoint)
        copies = pointer if pointer and pointer[0] != trial.trial_id else None
        if copies or self._saved_tags.get(trial.trial_id) != trial.experiment_tag:
            self._snapshot()
        seen = trial.run_metadata.last_result.get("training_iteration", 0)
        self.hooks.start_trial(trial.trial_id, plain(trial.config), seen, copies)

    # Checkpoints: Tune holds only the name of each, for PBT to choose from.

    def _process_trial_result(self, trial: Any, result: Json) -> Any:
        path = result.pop(CHECKPOINT_KEY, None)
        if path:
            pointer = _TrainingResult(Checkpoint(f"/{trial.trial_id}/{path}"), {})
            trial.run_metadata.checkpoint_manager._latest_checkpoint_result = pointer
        result.setdefault("config", trial.config)
        self._has_new_results = True
        decision = super()._process_trial_result(trial, result)
        self._hold_what_pbt_may_copy()  # before the trial goes on, and its next commit drops older checkpoints
        return decision

    def _hold_what_pbt_may_copy(self) -> None:
        if isinstance(self._scheduler_alg, PopulationBasedTraining):
            offered = [state.last_checkpoint for state in self._scheduler_alg._trial_state.values()]
            taken = [trial.checkpoint for trial in self._live_trials]
            self.hooks.hold_checkpoints({_trial_and_path(pointer)[1] for pointer in offered + taken if pointer})

    def _schedule_trial_save(self, trial: Any, result: Any = None) -> Any:
        return trial.checkpoint

    def _schedule_trial_restore(self, trial: Any) -> bool:
        return False

    def _schedule_trial_pause(self, trial: Any, should_checkpoint: bool = True) -> None:
        self._wait_for_old_actor(trial)
        super()._schedule_trial_pause(trial, should_checkpoint=False)

    def _wait_for_old_actor(self, trial: Any) -> None:
        """Start no actor until this trial's has exited, so that a trial never has two processes."""
        if trial in self._trial_to_actor:
            self._old_actors[self._trial_to_actor[trial]] = time.monotonic()

    # Ending trials

    def _schedule_trial_stop(self, trial: Any, exception: Exception | None = None) -> None:
        self._trial_has_stopped = True
        trial.run_metadata.invalidate_cache()
        super()._schedule_trial_stop(trial, exception)
        self.hooks.actor_stopped(trial.trial_id)

    def stop_trial(self, trial: Any) -> None:
        if not trial.is_finished():
            self.hooks.end_trial(trial.trial_id, stopped=True)
        super().stop_trial(trial)

    def _process_trial_failure(self, trial: Any, exception: Exception) -> None:
        restarts = self.hooks.should_restart(trial.trial_id, exception)
        if restarts:
            self._wait_for_old_actor(trial)
        else:
            self._register(trial)  # its process may have died before the journal knew the trial
            self.hooks.fail_trial(trial.trial_id)
        trial.max_failures = -1 if restarts else 0
        trial.run_metadata.num_failures += 1
        with self._hiding_error_from_optuna():
            super()._process_trial_failure(trial, exception)
        self._renew_waiting_requests()
        if not restarts and self.hooks.sweep.fail_fast:
            self._snapshot()
            raise SweepInterrupted

    @contextmanager
    def _hiding_error_from_optuna(self) -> Iterator[None]:
        """If Optuna learned that a trial failed, it would ignore that trial's result after a retry."""
        searcher = getattr(self._search_alg, "searcher", None)
        hide = type(searcher).__name__ == "OptunaSearch" and self.hooks.sweep.errored_trials != "ignore"
        if hide:
            self._search_alg.on_trial_complete = lambda *_, **__: None
        try:
            yield
        finally:
            if hide:
                del self._search_alg.on_trial_complete

    def _stop_experiment_if_needed(self) -> None:
        self.hooks.show(map(_view, self._trials))
        if self.hooks.is_budget_spent(len(self._trials)) or self._stopper.stop_all():
            for trial, status in self.hooks.trial_statuses().items():
                if status == "running":
                    self.hooks.end_trial(trial, stopped=True)
            if not self._is_ending:  # the last snapshot, so that a retry with a higher time_budget draws more trials
                self._snapshot()
                self._is_ending = True
            self.request_stop_experiment()
            super()._stop_experiment_if_needed()
            self._search_alg.is_finished = lambda: True


@contextmanager
def interrupting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SweepInterrupted(error) from error


def _raise_num_samples(search: Any, wanted: int) -> None:
    """A restored search has the count with which the sweep began."""
    if isinstance(search, SearchGenerator):
        search.set_state(search.get_state() | {"total_samples": max(search.total_samples, wanted)})
    elif isinstance(search, BasicVariantGenerator):
        (draws,) = search._iterators
        more = wanted - draws.num_samples
        if more > 0:
            search._total_samples += _count_spec_samples(draws.unresolved_spec, more)
            draws.num_samples = wanted
            draws.num_samples_left += more
            search._finished = False
    elif search.total_samples < wanted:
        raise InputError(f"{type(search).__name__} cannot draw more samples than it began with. Undo num_samples.")


def _creation_number(trial: Any) -> int:
    """The number with which a trial's tag begins, as in `3_lr=0.1` and `3@perturbed[lr=0.2]`."""
    tag = trial.experiment_tag.partition("@")[0]
    return int(tag.partition("_")[0])


def _trial_and_path(pointer: Any) -> tuple[str, str]:
    trial, _, path = pointer.path.lstrip("/").partition("/")
    return trial, path


def _view(trial: Any) -> TrialView:
    return TrialView(trial.trial_id, trial.status, trial.config, trial.run_metadata.last_result)
