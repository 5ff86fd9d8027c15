"""What Tune runs for every trial. It first repeats what Tune has not heard, and then runs the user's code."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

from ray import tune
from ray.tune.result import RESULT_DUPLICATE

from ...run.errors import InputError, is_typo, suggest
from ...run.history import Row
from ...run.outcome import Outcome
from ...run.values import Json, finite, flatten, merge, revive
from ..common.process import say
from ..common.user_code import prepare_for_user_code
from ..coordinator.sweeps import Backlog
from ..worker.context import AttemptContext
from . import trial_runners

CHECKPOINT_KEY = "xtrain_checkpoint"
_WORST = 1e30  # finite, as an infinity would turn a scheduler's percentiles into NaN


class JournalledTrial(tune.Trainable):  # type: ignore[misc]
    brief: ClassVar[AttemptContext]

    def setup(self, config: Json) -> None:
        prepare_for_user_code()
        # Merged here and not kept in Tune's state, so that keys that may change do.
        self._brief = replace(self.brief, trial=self.trial_id, config=merge(self.brief.config, config))
        sweep = self.brief.spec.sweep
        assert sweep is not None
        most = (sweep.scheduler or {}).get("max_t") if "time_attr" not in (sweep.scheduler or {}) else None
        self._limits = {"training_iteration": most or math.inf, **(sweep.stop if isinstance(sweep.stop, dict) else {})}
        self._doubted = False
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
        backlog: Backlog = self._brief.ask("backlog", self.trial_id)
        heard, metric = backlog.heard, self._brief.spec.metric
        metrics: Json = {}
        with closing(self._rows(backlog)) as rows:
            for row in rows:
                metrics = merge(metrics, row.metrics)
                result = self._result(row, metrics)
                names = flatten(result)
                self._doubt(names)
                if metric is not None and metric not in names:  # Tune's searchers would raise on this result
                    if any(names.get(name, -math.inf) >= limit for name, limit in self._limits.items()):
                        break
                elif (row.index or 0) > heard:
                    heard = row.index or 0
                    yield result
        self._brief.ask("end", self.trial_id)
        yield {RESULT_DUPLICATE: True}

    def _doubt(self, names: Json) -> None:
        """A name may be reported only now and then, so only a slip of the pen fails at the first report."""
        wanted = () if self._doubted else filter(None, (self._brief.spec.metric, *self._limits))
        self._doubted = True
        for name in (name for name in wanted if name not in names):
            if any(is_typo(name, known) for known in names):
                raise InputError(f"{name!r} was never reported. {suggest(name, names)}")
            say(f"WARNING: the sweep ranks or stops by {name!r}, which trial {self.trial_id} has not reported yet.")

    def _rows(self, backlog: Backlog) -> trial_runners.Body:
        yield from backlog.rows
        if backlog.finished:
            return
        if self._brief.spec.num_workers:
            yield from trial_runners.distributed(replace(self._brief, relay=True))
        else:
            yield from trial_runners.single_process(self._brief, self._trial_info, self._storage)

    def _result(self, row: Row, metrics: Json) -> Json:
        spec = self._brief.spec
        result: Json = {"done": False, **revive(metrics), "training_iteration": row.index, "time_total_s": row.seconds}
        names = flatten(result)
        if spec.metric in names and finite(result, spec.metric) is None:
            result = {**names, spec.metric: _WORST if spec.metric_mode == "min" else -_WORST}
        return {**result, CHECKPOINT_KEY: row.checkpoint}


def trial_class(brief: AttemptContext, resources: dict[str, float]) -> Any:
    bundles = tune.PlacementGroupFactory([resources])
    return type(
        "trial", (JournalledTrial,), {"brief": brief, "default_resource_request": classmethod(lambda *_: bundles)}
    )
