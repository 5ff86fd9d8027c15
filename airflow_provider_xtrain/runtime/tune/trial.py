"""What Tune runs for every trial. It first repeats what Tune has not heard, and then runs the user's code."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

from ray import tune
from ray.tune.result import RESULT_DUPLICATE

from ...run.ending import Ending
from ...run.errors import InputError, suggest
from ...run.history import Row
from ...run.values import Json, finite, flatten, merge, revive
from ..brief import Brief
from ..process import prepare_for_user_code
from ..sweep_ledger import Backlog
from . import bodies

CHECKPOINT_KEY = "xtrain_checkpoint"
PATIENCE_FOR_NAMES = 100
"""Reports after which a metric or stop condition that has not appeared counts as misspelt."""

_WORST = 1e30  # finite, as an infinity would turn a scheduler's percentiles into NaN


class Trial(tune.Trainable):  # type: ignore[misc]
    brief: ClassVar[Brief]

    def setup(self, config: Json) -> None:
        prepare_for_user_code()
        # Merged here and not kept in Tune's state, so that keys that may change do.
        self._brief = replace(self.brief, trial=self.trial_id, config=merge(self.brief.config, config))
        self._results = self._run()

    def train(self) -> Json:
        try:
            return next(self._results)
        except bodies.TrialFailedError:
            raise
        except Exception as error:
            raise bodies.TrialFailedError(Ending.of(error)) from None

    def cleanup(self) -> None:
        self._results.close()

    def _run(self) -> Generator[Json, None, None]:
        backlog: Backlog = self._brief.ask("backlog", self.trial_id)
        heard = backlog.heard
        metrics: Json = {}
        with closing(self._rows(backlog)) as rows:
            for row in rows:
                metrics = merge(metrics, row.metrics)
                result = self._result(row, metrics)
                is_comparable = self._brief.spec.metric is None or self._brief.spec.metric in flatten(metrics)
                if (row.index or 0) > heard and is_comparable:
                    heard = row.index or 0
                    yield result
        self._brief.ask("end", self.trial_id)
        yield {RESULT_DUPLICATE: True}

    def _rows(self, backlog: Backlog) -> bodies.Body:
        yield from backlog.rows
        if backlog.finished:
            return
        if self._brief.spec.num_workers:
            yield from bodies.distributed(replace(self._brief, relay=True))
        else:
            yield from bodies.single_process(self._brief, self._trial_info, self._storage)

    def _result(self, row: Row, metrics: Json) -> Json:
        spec = self._brief.spec
        result: Json = {"done": False, **revive(metrics), "training_iteration": row.index, "time_total_s": row.seconds}
        names = flatten(result)
        if spec.metric in names and finite(result, spec.metric) is None:
            result = {**names, spec.metric: _WORST if spec.metric_mode == "min" else -_WORST}
        if (row.index or 0) >= PATIENCE_FOR_NAMES:
            stop = spec.sweep.stop if spec.sweep and isinstance(spec.sweep.stop, dict) else {}
            if missing := [name for name in (spec.metric, *stop) if name and name not in names]:
                raise InputError(
                    f"{missing[0]!r} is in none of a trial's first {row.index} reports. {suggest(missing[0], names)}"
                )
        return {**result, CHECKPOINT_KEY: row.checkpoint}


def trial_class(brief: Brief, resources: dict[str, float]) -> Any:
    bundles = tune.PlacementGroupFactory([resources])
    return type("trial", (Trial,), {"brief": brief, "default_resource_request": classmethod(lambda *_: bundles)})
