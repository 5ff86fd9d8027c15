"""What `ray.train.report` and `Loop` mean in a script, whose working folder is otherwise committed for it."""

from collections.abc import Mapping
from typing import Any

from ....run.history.rows import STEP_METRICS
from ....run.values import plain_metrics
from ..commits.events import ScriptEvents
from .metrics import MetricLog


class ScriptReports:
    def __init__(self, events: ScriptEvents, metrics: MetricLog, reports_itself: bool) -> None:
        self._events = events
        self._metrics = metrics
        self.reports_itself = reports_itself
        """Whether the script makes its own checkpoints. Until it does, a report only logs its metrics."""

    def before_own_checkpoint(self) -> None:
        if not self.reports_itself:
            self._metrics.send()
            self._events.before_own_checkpoint()
            self.reports_itself = True

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = plain_metrics(metrics)
        counters = (values.get(name) for name in STEP_METRICS)
        step = next((value for value in counters if type(value) is int), None)
        self._metrics.log(values, step)
