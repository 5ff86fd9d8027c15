"""Every trial's `Trainable`. It replays the reports that Tune missed, and then runs the user's code."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ray import tune

from ...run.arguments.spec import Spec
from ...run.errors import suggest
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.values import Json, finite, flatten, merge, revive
from ..common.process import say
from ..common.user_code import prepare_for_user_code
from ..coordinator.messages import Backlog
from ..coordinator.sweeps import Sweeps
from ..ray_compat.trainables import CHECKPOINT_KEY, DONE_KEY
from ..worker.context import AttemptContext
from . import trial_runners
from .search import check_drawn

_RESERVED = ("done", "should_checkpoint", "config", "trial_id", "experiment_tag", DONE_KEY, CHECKPOINT_KEY)
_WORST = 1e30  # finite, as an infinity would turn a scheduler's percentiles into NaN


@dataclass(frozen=True)
class TrialDefinition:
    load_class: Callable[[], Any]
    """Returns the user's function or class, as a `Trainable` class. It is called in the trial's process."""

    resources: Callable[[Json], Any]
    """Returns what a trial with this config needs: as `Trainable.default_resource_request` does."""

    changed_config: Json = field(default_factory=dict)
    """Values that replace those in Tune's stored state."""


class JournalledTrial(tune.Trainable):  # type: ignore[misc]
    context: ClassVar[AttemptContext]
    definition: ClassVar[TrialDefinition]

    def setup(self, config: Json) -> None:
        prepare_for_user_code(self.context.run_uri, self.context.attempt)
        self._drawn = config
        # `config` is merged here and not stored in Tune's state, so that a retry can change what `may_change` allows.
        config = merge(merge(self.context.config, config), self.definition.changed_config)
        self._context = replace(self.context, trial=self.trial_id, config=config)
        spec = self.context.spec
        self._metric = spec.metric and name_in_tune(spec.metric, spec)
        self._limits = _limits_of(spec)
        self._names_checked = False
        self._results = self._run()

    def train(self) -> Json:
        try:
            return next(self._results)
        except trial_runners.TrialFailedError:
            raise
        except Exception as error:
            raise trial_runners.TrialFailedError(Outcome.of(error)) from None

    def cleanup(self) -> None:
        self._results.close()

    def _run(self) -> Generator[Json, None, None]:
        check_drawn(self._drawn)
        backlog = self._context.coordinator.call(Sweeps.backlog, self.trial_id)
        seen = backlog.seen
        metric = self._metric
        metrics: Json = {}
        with closing(self._rows(backlog)) as rows:
            for row in rows:
                metrics = merge(metrics, row.metrics)
                result = self._result(row, metrics)
                names = flatten(result)
                self._warn_if_missing(names)
                if metric is not None and metric not in names:  # Tune's searchers would raise on this result
                    if any(names.get(name, -math.inf) >= limit for name, limit in self._limits.items()):
                        break
                elif (row.index or 0) > seen:
                    seen = row.index or 0
                    yield result
        self._context.coordinator.call(Sweeps.end_trial, self.trial_id)
        yield {DONE_KEY: True}

    def _warn_if_missing(self, names: Json) -> None:
        """Look in the first report for the metrics that rank and stop trials. They may still come later."""
        if self._names_checked:
            return
        self._names_checked = True
        for name in (self._metric, *self._limits):
            if name and name not in names:
                problem = f"the sweep ranks or stops by {name!r}, which trial {self.trial_id} has not reported yet"
                say(f"WARNING: {problem}. {suggest(name, names)}")

    def _rows(self, backlog: Backlog) -> trial_runners.TrialRunner:
        yield from backlog.rows
        if backlog.finished:
            return
        if self._context.spec.num_workers:
            yield from trial_runners.distributed(replace(self._context, relay=True))
        else:
            yield from trial_runners.single_process(self._context, self, self.definition.load_class)

    def _result(self, row: Row, metrics: Json) -> Json:
        spec = self._context.spec
        result: Json = {"done": False, **names_in_tune(revive(metrics), spec)}
        result |= {"training_iteration": row.index, "time_total_s": row.seconds, "trial_id": self.trial_id}
        names = flatten(result)
        if self._metric in names and finite(result, self._metric) is None:
            result = {**names, self._metric: _WORST if spec.mode == "min" else -_WORST}
        return {**result, CHECKPOINT_KEY: row.checkpoint}


def _limits_of(spec: Spec) -> Json:
    """The values of a result at which Tune would end the trial, by name."""
    assert spec.sweep is not None
    scheduler = spec.sweep.scheduler or {}
    most_iterations = None if "time_attr" in scheduler else scheduler.get("max_t")
    limits = {"training_iteration": most_iterations or math.inf}
    if isinstance(spec.sweep.stop, dict):
        limits |= names_in_tune(spec.sweep.stop, spec)
    return limits


def name_in_tune(name: str, spec: Spec) -> str:
    """A Ray Train function may call a metric `done`, which would mean to Tune that the trial has ended."""
    return f"reported_{name}" if spec.num_workers and name in _RESERVED else name


def names_in_tune(metrics: Mapping[str, Any], spec: Spec) -> Json:
    return {name_in_tune(name, spec): value for name, value in metrics.items()}


def trial_class(context: AttemptContext, definition: TrialDefinition) -> Any:
    """Tune's stored state has this class's name."""
    resources = classmethod(lambda _, config: definition.resources(config))
    members = {"context": context, "definition": definition, "default_resource_request": resources}
    return type("trial", (JournalledTrial,), members)
