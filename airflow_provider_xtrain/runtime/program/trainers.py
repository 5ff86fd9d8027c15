"""Takes over a program's Ray Train trainers."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...checkpoint.retention import training_result
from ...run.journal.entries import NO_TRIAL, StageEntered
from ..ray_compat import names
from ..ray_compat.fit_calls import rays_own, replacing, replacing_trainer_fit
from ..worker.context import AttemptContext
from .settings import code_digest, describe_settings, location_of, name_of
from .stages import StageEnd, Stages

_DEFAULT_NAME = "ray_train_run-"


class Trainers:
    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._results: dict[str, Any] = {}
        """Each `Result`, by the program's own path for it and by its `path`."""
        self._failed: dict[str, int] = {}
        """The number of each stage that has failed in this run of the program, by its location."""

    def install(self, until: ExitStack) -> None:
        until.enter_context(replacing_trainer_fit(self._fit))
        until.enter_context(replacing("ray.train.v2.api.result:Result", "from_path", self._from_path))

    def _fit(self, trainer: Any) -> Any:
        names.require(names.TRAIN)
        from ..train.own_trainer import overrides_of_trainer, ray_result

        stages = self._stages
        run_config = trainer.run_config
        location = location_of(run_config.storage_path, run_config.name)
        function = trainer.train_loop_per_worker
        config = trainer.train_loop_config
        values = {"kind": "trainer", "function": name_of(function), "config": config or {}}
        with stages.one_at_a_time:
            # As in Ray, a second fit() with the name of a failed one resumes that.
            number = self._failed.setdefault(location, stages.count + 1)
            overrides = overrides_of_trainer(trainer, stages.task_spec)
            source = self._checkpoint_of_same_name(number, location)
            if source:
                overrides["resume_from_checkpoint"] = source
            settings = describe_settings(values, run_config.name)
            code = "" if trainer.datasets else code_digest(function, config, source)  # no digest says what data holds
            entry = StageEntered(number, type(trainer).__name__, location, settings, code, overrides)
            end = stages.run_stage(entry, partial(self._train, trainer))
            del self._failed[location]
            kept = stages.state.at_stage(number).kept(NO_TRIAL)
        result = ray_result(trainer, stages.run.uri, kept, end.value, stages.results_folder(number))
        self._results[location] = self._results[result.path] = result
        return result

    def _train(self, trainer: Any, context: AttemptContext) -> StageEnd:
        from ..train.own_trainer import fit_own_trainer, ray_error

        workers = fit_own_trainer(context, trainer, self._stages.setup.files.cancel)
        if workers.outcome:
            return StageEnd(workers.outcome, error=ray_error(workers.outcome, workers.errors))
        return StageEnd(training_result(self._stages.state, workers.last_row), workers.return_value)

    def _checkpoint_of_same_name(self, number: int, location: str) -> str | None:
        """In Ray, a trainer with the name of an earlier one starts from that one's newest checkpoint.

        Only stored names are compared. Two names with timestamps may be equal when finished stages return at once.
        """
        if os.path.basename(location).startswith(_DEFAULT_NAME):
            return None
        stages = self._stages.state.stages
        if number <= len(stages):
            location = stages[number - 1].location
        for earlier in reversed(stages[: number - 1]):
            kept = earlier.work.kept(NO_TRIAL)
            if earlier.location == location and kept:
                return self._stages.run.uri_of(kept[-1].path)
        return None

    def _from_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        from ray.train import Result

        return self._results.get(location_of(path)) or rays_own(Result.from_path)(path, *args, **kwargs)
