"""What `ray.train.report` and `Loop` mean in a script, whose working folder is otherwise committed for it."""

from collections.abc import Mapping
from typing import Any

from ....run.history.rows import STEP_METRICS
from ....run.values import plain_metrics
from ..commits.events import ScriptEvents
from ..commits.shared import SharedState
from .metrics import MetricLog


class ScriptReports:
    def __init__(self, events: ScriptEvents, shared: SharedState, metrics: MetricLog) -> None:
        self._events = events
        self._shared = shared
        self._metrics = metrics

    def before_own_checkpoint(self) -> None:
        if not self._shared.reports_itself:
            self._metrics.send()
            self._events.before_own_checkpoint()

    def take(self, metrics: Mapping[str, Any], has_checkpoint: bool) -> bool:
        """Until the script makes a checkpoint of its own, a report only logs its metrics. Returns whether it did."""
        if has_checkpoint:
            self.before_own_checkpoint()
        if self._shared.reports_itself:
            return False
        values = plain_metrics(metrics)
        counters = (values.get(name) for name in STEP_METRICS)
        step = next((value for value in counters if type(value) is int), None)
        self._metrics.log(values, step)
        return True
