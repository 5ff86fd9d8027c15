"""A run's metric history, folded line by line into what the page draws."""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ..run.history.rows import STEP_METRICS, roll_back
from ..run.journal.entries import NO_TRIAL
from ..run.values import NOT_FINITE, Json, flatten
from .series import Series

MAX_METRICS = 32
MAX_TRIALS = 1000
MAX_POINTS = 2000
MAX_TRIAL_POINTS = 120
_MAX_LOST = 10
_MAX_RESUMES = 500


@dataclass(frozen=True, slots=True)
class Position:
    row: int
    step: int
    time: float
    attempt: int


@dataclass(frozen=True)
class WorkerStart:
    """Workers started again."""

    time: float
    attempt: int
    saved: Position
    """The checkpoint that they resumed from."""

    reached: Position
    """How far the workers before them had come."""


class TrialHistory:
    """The history of a training, or of one trial."""

    def __init__(self, is_trial: bool) -> None:
        self._most_points = MAX_TRIAL_POINTS if is_trial else MAX_POINTS
        self._most_saved = 20 if is_trial else 5000
        self.series: dict[str, Series] = {}
        self.lost: deque[dict[str, Series]] = deque(maxlen=0 if is_trial else _MAX_LOST)
        """The parts of each curve that no checkpoint had saved, and that were trained again."""
        self.saved: dict[str, Position] = {}
        self.resumes: deque[WorkerStart] = deque(maxlen=0 if is_trial else _MAX_RESUMES)
        self.steps_rise = True
        self.counts_steps = False
        """Whether `step` is the training's own count of steps, and not one of epochs or reports."""
        self.counts_epochs = False
        self.rates: dict[str, Rate] = {"step": Rate(), "epoch": Rate()}
        self.rows = 0
        self.attempt = 0
        """The last one in which its workers ran."""
        self._last: Json | None = None
        self._began = 0.0

    @property
    def last(self) -> Position | None:
        line = self._last
        return Position(self.rows, line["step"], line["time"], line["attempt"]) if line else None

    def add(self, line: Json, numbers: dict[str, float], kept: Container[str]) -> None:
        step = line["step"]
        if self._last and step < self._last["step"]:
            self.steps_rise = False
        self.rows += 1
        self._last, self.attempt = line, line["attempt"]
        for name, value in numbers.items():
            if (series := self.series.get(name)) is None:
                series = self.series[name] = Series(self._most_points)
            series.add(self.rows, step, value)
        if path := line["checkpoint"]:
            self.saved[path] = Position(self.rows, step, line["time"], line["attempt"])
            if len(self.saved) > self._most_saved:
                self.saved.pop(next((one for one in self.saved if one not in kept), ""), None)
        self._count(line)

    def resume(self, line: Json) -> None:
        """Workers started again. What came after their checkpoint moves to `lost`."""
        reached, path = self.last, line["resumed"]
        if reached:
            saved = roll_back(self.saved, path, Position(0, 0, self._began, reached.attempt), reached)
            self.resumes.append(WorkerStart(line["time"], line["attempt"], saved, reached))
            if lost := {name: part for name, one in self.series.items() if (part := one.cut(saved.row))}:
                self.lost.append(lost)
            if path in self.saved:  # so that a second resume from it counts only the time from now as lost
                self.saved[path] = Position(saved.row, saved.step, line["time"], line["attempt"])
            self.rows = saved.row
            self._last = {**line, "step": saved.step}
        self._began, self.attempt = line["time"], line["attempt"]
        for rate in self.rates.values():
            rate.first = None

    def _count(self, line: Json) -> None:
        metrics, is_report = line["metrics"], line["index"] is not None
        epoch = metrics.get("epoch")
        if not is_report or "step" in metrics or "global_step" in metrics:
            self.counts_steps = True
            self.rates["step"].note(line["time"], line["step"], False)
        if type(epoch) in (int, float):
            self.counts_epochs = True
            self.rates["epoch"].note(line["time"], epoch, is_report and not self.counts_steps)


class Rate:
    """How far a counter has come, and how fast since the workers last started."""

    def __init__(self) -> None:
        self.first: tuple[float, float] | None = None
        self.last: tuple[float, float] | None = None
        self.lags = False
        """The counter starts at 0 and names the current step or epoch, so it is one behind when the run ends."""
        self._offset = 0

    def note(self, time: float, count: float, ends_a_unit: bool) -> None:
        if self.last is None and count == 0:
            self._offset = int(ends_a_unit)  # the report of epoch 0 says that one epoch is done
            self.lags = not ends_a_unit
        count += self._offset
        if self.first is None or self.last is None or count != self.last[1]:
            self.last = time, count
            self.first = self.first or self.last

    def per_second(self) -> float | None:
        if self.first and self.last and self.last[0] > self.first[0] and self.last[1] > self.first[1]:
            return (self.last[1] - self.first[1]) / (self.last[0] - self.first[0])
        return None


class Curves:
    def __init__(self, first_metric: str | None = None) -> None:
        self.tracks: dict[str, TrialHistory] = {}
        self.names: dict[str, None] = {first_metric: None} if first_metric else {}
        """The metrics that have curves, in the order they came."""
        self.kept: Container[str] = ()
        """The paths of the checkpoints that the run can still be rewound to."""
        self.left_out = False
        """Whether there were more metrics or trials than are kept."""

    def add(self, line: Json) -> None:
        if (track := self.tracks.get(line["trial"])) is None:
            if len(self.tracks) >= MAX_TRIALS:
                self.left_out = True
                return
            track = self.tracks[line["trial"]] = TrialHistory(line["trial"] != NO_TRIAL)
        if "resumed" in line:
            track.resume(line)
        else:
            track.add(line, self._numbers(line["metrics"]), self.kept)

    def _numbers(self, metrics: Json) -> dict[str, float]:
        numbers = {}
        for name, value in metrics.items():
            if type(value) is dict and value:
                numbers.update(self._numbers(flatten({name: value})))
            elif name not in STEP_METRICS and (number := value if type(value) is float else _number(value)) is not None:
                if name in self.names or len(self.names) < MAX_METRICS:
                    self.names[name] = None
                    numbers[name] = number
                else:
                    self.left_out = True
        return numbers


def _number(value: Any) -> float | None:
    if type(value) is int:
        return float(value) if value.bit_length() < 1024 else math.inf
    return float(value) if value in NOT_FINITE else None
