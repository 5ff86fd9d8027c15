"""Notices if the task's `metric` is never reported, or never with a checkpoint."""

from ...checkpoint.retention import ranked
from ...run.errors import InputError, suggest
from ...run.values import Json, flatten
from .progress_log import ProgressLog
from .run_writer import RunWriter


class RankingMetric:
    def __init__(self, writer: RunWriter, log: ProgressLog) -> None:
        self._writer = writer
        self._log = log
        self._missing = writer.spec.metric
        self._reported: set[str] = set()
        for checkpoint in writer.state.kept():
            self.note(checkpoint.metrics)

    def note(self, metrics: Json) -> None:
        if self._missing:
            self._reported.update(flatten(metrics))
        if self._missing in self._reported:
            self._missing = None

    def warn_if_missing(self) -> None:
        """It only warns, as a metric may be computed only now and then."""
        name = self._missing
        if name:
            advice = f"If it never is, this fails at the end. {suggest(name, self._reported)}"
            self._log.add_once(f"WARNING: the metric {name!r} has not been reported yet. {advice}", subject=name)

    def require(self) -> None:
        name = self._missing
        if name:
            raise InputError(f"The metric {name!r} was never reported. {suggest(name, self._reported)}")

    def warn_if_none_is_ranked(self) -> None:
        spec = self._writer.spec
        kept = self._writer.state.kept()
        if spec.metric and kept and not ranked(kept, spec):
            self._log.add_once(
                f"WARNING: no checkpoint has a finite {spec.metric!r} of its own step, so best_checkpoint is the "
                "latest. Report it with the checkpoint. With Loop, log it at a multiple of every_steps."
            )
