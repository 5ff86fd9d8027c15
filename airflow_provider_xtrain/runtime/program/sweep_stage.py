"""One sweep of a Ray program: from the arguments of `tune.run` to a stage, and back to Tune's own result."""

import inspect
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import ray
from ray import tune
from ray.tune.registry import get_trainable_cls

from ...run.arguments.spec import Sweep
from ...run.decisions.decide import is_exempt
from ...run.errors import InputError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row, read_lines, surviving
from ...run.journal.entries import Checkpoint, StageEntered
from ...run.journal.stage import Stage, Work
from ...run.values import Json, revive
from ..ray_compat.analysis import TrialRecord, analysis_of, trial_of
from ..train.own_trainer import best_checkpoints, ray_checkpoint, retention_of
from ..tune.sweep import run_sweep
from ..tune.trial import TrialDefinition
from ..tune.trial_runners import as_class
from ..worker.context import AttemptContext
from .settings import code_digest, describe_settings, name_of
from .stages import StageEnd, Stages

_PASSED_ON = (
    "config",
    "log_to_file",
    "metric",
    "mode",
    "name",
    "resources_per_trial",
    "scheduler",
    "search_alg",
    "stop",
    "trial_name_creator",
)
_UNSUPPORTED = ("restore", "export_formats", "keep_checkpoints_num", "checkpoint_score_attr", "checkpoint_freq")
_CONSTANTS = (str, int, float, bool, type(None))


class SweepStage:
    def __init__(
        self, stages: Stages, number: int, location: str, trainable: Any, options: Json, restored: Stage | None
    ) -> None:
        """`restored` is the stage that `Tuner.restore` has named, whose search is the stored one."""
        for name in _UNSUPPORTED:
            if options.get(name):
                raise InputError(f"A ray_script cannot use tune.run({name}=...). Use a Tuner and its RunConfig.")
        self._stages = stages
        self._number = number
        self._location = location
        self._trainable = get_trainable_cls(trainable) if isinstance(trainable, str) else trainable
        self._options = options
        self._restored = restored
        self._checkpoint_config = options.get("checkpoint_config") or tune.CheckpointConfig()
        space = options.get("config") or {}
        self._space: Json = space if isinstance(space, dict) else space.to_dict()  # as RLlib's configs have

    def run(self) -> Any:
        """Returns Tune's `ExperimentAnalysis`."""
        if self._restored:
            settings = self._restored.settings
            code = self._restored.code
        else:
            settings = self._settings()
            code = code_digest(self._trainable, self._space)
        entry = StageEntered(self._number, "Tuner", self._location, settings, code, self._overrides())
        end = self._stages.run_stage(entry, self._train, even_if_finished=self._asks_for_errored_trials())
        work = self._stages.state.stages[self._number - 1].work
        rows = surviving(read_lines(self._stages.run, self._number))
        trials = [self._trial(record, rows.get(record.id, []), work) for record in end.value]
        folder = self._stages.results_folder(self._number)
        return analysis_of(trials, folder, self._options.get("metric"), self._options.get("mode"))

    def raise_for_failed_trials(self, analysis: Any) -> None:
        """`tune.run` does so by default, and a `Tuner` does not."""
        failed = [trial for trial in analysis.trials if trial.status == "ERROR"]
        if failed and self._options.get("raise_on_failed_trial", True):
            raise tune.TuneError("Trials did not complete", failed)

    def _train(self, context: AttemptContext) -> StageEnd:
        trainable_class = as_class(self._trainable)
        load_class = partial(as_class, self._trainable)
        definition = TrialDefinition(load_class, trainable_class.default_resource_request, self._changed_config())
        options = {name: self._options.get(name) for name in _PASSED_ON}
        options["callbacks"] = self._options.get("callbacks") or []
        end = run_sweep(self._stages.run, context, definition, options)
        error = end.error
        if end.was_interrupted and isinstance(end.result, Outcome):
            error = error or tune.TuneError(end.result.summary())
        elif self._options.get("fail_fast") == "raise":
            error = next((record.error for record in end.trials if record.error), None)
        return StageEnd(end.result, end.trials, error)

    def _settings(self) -> Json:
        constants = self._constants()
        values = {
            "kind": "sweep",
            "function": name_of(self._trainable),
            "config": constants,
            "search_space": {key: value for key, value in self._space.items() if key not in constants},
            "num_samples": self._options.get("num_samples", 1),
            "searcher": self._options.get("search_alg"),
            "scheduler": self._options.get("scheduler"),
            "metric": self._options.get("metric"),
            "metric_mode": self._options.get("mode"),
        }
        return describe_settings(values, self._options.get("name"))

    def _constants(self) -> Json:
        return {key: value for key, value in self._space.items() if isinstance(value, _CONSTANTS)}

    def _changed_config(self) -> Json:
        """The constants that may have changed since Tune stored them."""
        attempt = self._stages.state.attempts[-1]
        mutated = getattr(self._options.get("scheduler"), "_hyperparam_mutations", {})
        return {
            key: value
            for key, value in self._constants().items()
            if key not in mutated and (attempt.on_change == "resume" or is_exempt(f"config.{key}", attempt.may_change))
        }

    def _overrides(self) -> Json:
        options = self._options
        spec = self._stages.task_spec
        budget = options.get("time_budget_s")
        stop = options.get("stop")
        sweep = Sweep(
            search_space="the program's",
            num_samples=options.get("num_samples", 1),
            max_concurrent_trials=options.get("max_concurrent_trials") or None,
            stop=stop if isinstance(stop, dict) else None,
            time_budget=budget.total_seconds() if isinstance(budget, timedelta) else budget,
            fail_fast=bool(options.get("fail_fast")),
        )
        if self._restored:
            resume = options["resume_config"]
            sweep = replace(
                sweep,
                num_samples=self._restored.overrides["sweep"]["num_samples"],
                errored_trials="restart" if resume.errored.name == "RESTART" else "resume",
                resume_unfinished=resume.unfinished.name != "SKIP",
            )
        overrides = {
            "sweep": vars(sweep),
            "num_workers": None,
            "max_failures": options.get("max_failures") or spec.max_failures,
            **retention_of(self._checkpoint_config, spec),
            **self._metric(),
        }
        if inspect.isclass(self._trainable) and self._checkpoint_config.num_to_keep is None:
            # A class is saved after each iteration, and Ray would have kept only these.
            overrides["keep_checkpoints"] = spec.keep_checkpoints
            overrides["keep_every_steps"] = self._checkpoint_config.checkpoint_frequency or spec.keep_every_steps
        return overrides

    def _metric(self) -> Json:
        """A program names its metric in the `TuneConfig`, or in its scheduler or searcher."""
        candidates = [(self._options.get("metric"), self._options.get("mode"))]
        for name in ("scheduler", "search_alg"):
            part = self._options.get(name)
            candidates.append((getattr(part, "metric", None), getattr(part, "_mode", None)))
        for metric, mode in candidates:
            if isinstance(metric, str) and mode in ("min", "max"):
                return {"metric": metric, "metric_mode": mode}
        return {}

    def _asks_for_errored_trials(self) -> bool:
        if self._restored is None or self._options["resume_config"].errored.name == "SKIP":
            return False
        return any(trial.status == "errored" for trial in self._restored.work.trials.values())

    def _trial(self, record: TrialRecord, rows: list[Row], work: Work) -> Any:
        known = work.trials.get(record.id)
        if known and known.error and not record.error:  # it failed in an earlier attempt
            record = replace(record, error=ray.exceptions.RayTaskError("train", known.error, RuntimeError(known.error)))
        results = _results_of(record, [row for row in rows if row.index])
        kept = work.kept(record.id)

        def with_metrics(checkpoint: Checkpoint) -> tuple[Any, Json]:
            metrics = {**revive(checkpoint.metrics), "training_iteration": checkpoint.index}
            return ray_checkpoint(tune.Checkpoint, self._stages.run.uri, checkpoint), metrics

        listed = list(map(with_metrics, best_checkpoints(kept, self._checkpoint_config)))
        latest = with_metrics(kept[-1]) if kept else None
        return trial_of(record, self._stages.results_folder(self._number), results, listed, latest)


def _results_of(record: TrialRecord, rows: list[Row]) -> list[Json]:
    """The reports, with the keys that Tune adds."""
    results = []
    seconds_before = 0.0
    for row in rows:
        added = {
            "training_iteration": row.index,
            "trial_id": record.id,
            "timestamp": int(row.time),
            "time_this_iter_s": row.seconds - seconds_before,
            "time_total_s": row.seconds,
            "config": record.config,
        }
        results.append({"done": row is rows[-1] and not record.error, **revive(row.metrics), **added})
        seconds_before = row.seconds
    return results
