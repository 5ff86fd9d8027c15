"""Takes over a program's `Tuner`s and its calls of `tune.run`.

A `Tuner` writes its definition to its `storage_path` as it is made, so it gets a local folder in place of that. The
definition is stored with its stage, which lets `Tuner.restore` work in a later attempt.
"""

import copy
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ...run.decisions.decide_stage import changed_since
from ...run.errors import InputError
from ...run.journal.folder import attempt_path
from ...run.journal.stage import Stage
from ...run.masking import mask
from ...run.values import digest
from ..ray_compat import names
from ..ray_compat.fit_calls import rays_own, replacing, replacing_tune_run
from .settings import location_of
from .stages import Stages

_DEFINITION = "tuner.pkl"
_DEFAULT_STORAGE = "~/ray_results"


class Tuners:
    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._scratch = tempfile.TemporaryDirectory(prefix="xtrain-tuners-")
        self._storage_paths: dict[str, str] = {}
        """The program's own `storage_path` for each local folder."""
        self._restored: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The stage of each `Tuner` that `restore` has returned."""
        self._numbers: dict[str, int] = {}
        """The stages of this run of the program, by their location and by their `experiment_path`."""
        self._analyses: dict[int, Any] = {}

    def install(self, until: ExitStack) -> None:
        until.enter_context(self._scratch)
        until.enter_context(replacing_tune_run(self._run))
        methods: dict[str, Callable[..., Any]] = {
            "__init__": self._init,
            "can_restore": self._can_restore,
            "restore": self._restore,
            "get_results": self._get_results,
        }
        for name, method in methods.items():
            until.enter_context(replacing("ray.tune:Tuner", name, method))

    def _init(self, tuner: Any, *args: Any, run_config: Any = None, **options: Any) -> None:
        from ray import tune

        run_config = copy.copy(run_config or tune.RunConfig())
        run_config.storage_path = self._local_folder_for(run_config.storage_path or _DEFAULT_STORAGE)
        run_config.storage_filesystem = None
        rays_own(tune.Tuner.__init__)(tuner, *args, run_config=run_config, **options)

    def _can_restore(self, path: Any, storage_filesystem: Any = None) -> bool:
        stage = self._stage_at(location_of(path))
        if stage is None or changed_since(self._stages.state, stage):
            return False
        return self._stored_definition(stage) is not None

    def _restore(self, path: Any, trainable: Any, *args: Any, **options: Any) -> Any:
        from ray import tune

        stage = self._stage_at(location_of(path))
        definition = stage and self._stored_definition(stage)
        if not stage or not definition:  # an experiment from elsewhere, whose results can be read
            return rays_own(tune.Tuner.restore)(path, trainable, *args, **options)
        storage_path, name = os.path.split(stage.location)
        folder = Path(self._local_folder_for(storage_path), name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _DEFINITION).write_bytes(definition)
        options.pop("storage_filesystem", None)
        tuner = rays_own(tune.Tuner.restore)(str(folder), trainable, *args, **options)
        self._restored[tuner] = stage.number
        return tuner

    def _get_results(self, tuner: Any) -> Any:
        from ray import tune

        number = self._restored.get(tuner)
        if number is None:
            return rays_own(tune.Tuner.get_results)(tuner)
        if number in self._analyses:
            return tune.ResultGrid(self._analyses[number])
        return tuner.fit()  # the stage keeps its place in the program's order, and is finished first

    def _run(self, run_or_experiment: Any, **options: Any) -> Any:
        """Takes the place of `tune.run`, and returns its `ExperimentAnalysis`."""
        names.require(names.TUNE)
        from .sweep_stage import SweepStage

        storage_path = str(options.get("storage_path") or _DEFAULT_STORAGE)
        name = options.get("name") or ""
        location = location_of(self._storage_paths.get(storage_path, storage_path), name)
        stages = self._stages
        with stages.one_at_a_time:
            is_restored = options.get("resume_config") is not None
            restored = self._stage_at(location) if is_restored else None
            if is_restored and restored is None:
                raise InputError(
                    f"The program restores the experiment {location}, which is not of this run. Let it make a new "
                    "Tuner, as it does when Tuner.can_restore is False. A retry resumes that by itself."
                )
            number = restored.number if restored else stages.count + 1
            self._numbers[location] = self._numbers[str(stages.results_folder(number))] = number
            if storage_path in self._storage_paths:
                self._store_definition(Path(storage_path, name, _DEFINITION).read_bytes(), number)
            sweep = SweepStage(stages, number, location, run_or_experiment, options, restored)
            self._analyses[number] = sweep.run()
        sweep.raise_for_failed_trials(self._analyses[number])
        return self._analyses[number]

    def _local_folder_for(self, storage_path: Any) -> str:
        folder = os.path.join(self._scratch.name, digest(str(storage_path))[:16])
        self._storage_paths[folder] = str(storage_path)
        return folder

    def _stage_at(self, location: str) -> Stage | None:
        """The sweep at this location that has trials: one that the program has come to, or else the next stage."""
        stages = self._stages.state.stages
        number = self._numbers.get(location, self._stages.count + 1)
        if number > len(stages):
            return None
        stage = stages[number - 1]
        is_there = location in self._numbers or stage.location == location
        return stage if is_there and stage.work.trials else None

    def _store_definition(self, definition: bytes, number: int) -> None:
        """A definition with a secret, such as a logger's key, is not stored. A retry then makes a new Tuner."""
        if mask(definition) == definition:
            self._stages.run.store.write(_definition_path(self._stages.setup.attempt, number), definition)

    def _stored_definition(self, stage: Stage) -> bytes | None:
        attempts = range(self._stages.setup.attempt, 0, -1)
        stored = (self._stages.run.store.read(_definition_path(attempt, stage.number)) for attempt in attempts)
        return next(filter(None, stored), None)


def _definition_path(attempt: int, number: int) -> str:
    return attempt_path(attempt, f"stages/{number}/{_DEFINITION}")
