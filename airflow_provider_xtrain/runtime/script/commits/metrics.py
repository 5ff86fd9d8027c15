"""Holds the metrics that rank 0's script has logged, until they go to the history, to a checkpoint, or to Tune."""

import threading
from dataclasses import dataclass

from ....run.values import Json
from ...worker.session import WorkerSession

_STEPS_REMEMBERED = 1000


@dataclass(frozen=True)
class LoggedMetrics:
    step: int
    metrics: Json
    step_of_weights: int | None
    """The step of the weights that they were measured on. It differs from `step` if the script counts in epochs."""


class ScriptMetrics:
    def __init__(self, session: WorkerSession) -> None:
        self._session = session
        self._ranked_by = session.context.spec.metric if session.rank_info.trial else None
        self._lock = threading.Lock()
        self._unsent: list[LoggedMetrics] = []
        self._by_step: dict[int, Json] = {}
        self._for_tune: list[LoggedMetrics] = []

    def add(self, lines: list[LoggedMetrics]) -> None:
        with self._lock:
            for line in lines:
                self._unsent.append(line)
                if line.step_of_weights is not None:
                    self._by_step.setdefault(line.step_of_weights, {}).update(line.metrics)
                if self._ranked_by in line.metrics:
                    self._for_tune.append(line)
            for step in list(self._by_step)[:-_STEPS_REMEMBERED]:
                del self._by_step[step]

    def send(self, up_to_step: int | None = None) -> None:
        """Add lines to the history. Those after `up_to_step` wait, as they must follow that step's checkpoint there."""
        with self._lock:
            while self._unsent:
                line = self._unsent[0]
                if up_to_step is not None and (line.step_of_weights or 0) > up_to_step:
                    break
                del self._unsent[0]
                self._session.log(line.step, line.metrics)
        self._session.poller.send_lines()

    def of_step(self, step: int | None) -> Json:
        if step is None:
            return {}
        with self._lock:
            return dict(self._by_step.get(step, {}))

    @property
    def tune_is_waiting(self) -> bool:
        return bool(self._for_tune)

    def take_for_tune(self) -> list[LoggedMetrics]:
        """Take the lines that have a sweep's `metric`. Each is one iteration of the trial."""
        with self._lock:
            lines = self._for_tune
            self._for_tune = []
        return lines
