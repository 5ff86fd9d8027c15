"""A run's metric history, folded line by line into what the page draws."""

import math
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from ..run.history.rows import STEP_METRICS, roll_back
from ..run.journal.entries import NO_TRIAL
from ..run.values import NOT_FINITE, Json, flatten
from .rate import Rate
from .series import Series

MAX_METRICS = 32
MAX_TRIALS = 1000
MAX_POINTS = 2000
MAX_TRIAL_POINTS = 120
_MAX_SYSTEM_SERIES = 66
_MAX_SYSTEM_POINTS = 400


@dataclass(frozen=True, slots=True)
class Position:
    """A place in a trial's history."""

    row: int
    step: int
    time: float
    attempt: int
    counts: dict[str, float | None] = field(default_factory=dict)
    """How many steps and epochs were done."""


@dataclass(frozen=True)
class WorkerStart:
    """Workers started again."""

    time: float
    attempt: int
    saved: Position
    """The checkpoint that they resumed from."""

    reached: Position
    """How far the workers before them had come."""


@dataclass(frozen=True)
class _Limits:
    points: int
    saves: int
    lost_parts: int
    resumes: int


_TRAINING_LIMITS = _Limits(points=MAX_POINTS, saves=5000, lost_parts=10, resumes=500)
_TRIAL_LIMITS = _Limits(points=MAX_TRIAL_POINTS, saves=20, lost_parts=0, resumes=0)


class TrialHistory:
    """The history of a training, or of one trial of a sweep."""

    def __init__(self, trial: str = NO_TRIAL) -> None:
        self._limits = _TRAINING_LIMITS if trial == NO_TRIAL else _TRIAL_LIMITS
        self.series: dict[str, Series] = {}
        self.system: dict[str, Series] = {}
        """What the job measured by itself. These series have times in place of steps."""
        self.lost: deque[dict[str, Series]] = deque(maxlen=self._limits.lost_parts)
        """The parts of each curve that came after the checkpoint from which training went on."""
        self.saved: dict[str, Position] = {}
        """The position of each checkpoint, by its path."""
        self.resumes: deque[WorkerStart] = deque(maxlen=self._limits.resumes)
        self.rates = {"step": Rate(), "epoch": Rate()}
        self.steps_rise = True
        self.counts_steps = False
        """Whether `step` is the training's own count of steps, and not one of epochs or reports."""
        self.counts_epochs = False
        self.rows = 0
        self.attempt = 0
        """The last attempt in which its workers ran."""
        self.first_start = math.inf
        """The time at which its first workers started."""
        self._last_line: Json | None = None
        self._reached: Position | None = None
        """Where the history ended before it was cut, until workers start again."""
        self._started_at = 0.0
        self._measurements = 0
        self._measured_at = 0.0

    @property
    def last(self) -> Position | None:
        line = self._last_line
        if line is None:
            return None
        counts = {unit: rate.count for unit, rate in self.rates.items()}
        return Position(self.rows, line["step"], line["time"], line["attempt"], counts)

    def latest_values(self) -> dict[str, float]:
        return {name: series.values[-1] for name, series in self.series.items() if series.values}

    def add(self, line: Json, numbers: dict[str, float], kept: Container[str]) -> None:
        step = line["step"]
        if self._last_line and step < self._last_line["step"]:
            self.steps_rise = False
        self.rows += 1
        self.attempt = line["attempt"]
        self._last_line = line
        for name, value in numbers.items():
            if name not in self.series:
                self.series[name] = Series(self._limits.points)
            self.series[name].add(self.rows, step, value)
        self._count(line)
        if line["checkpoint"]:
            self._note_save(line["checkpoint"], kept)

    def measure(self, time: float, values: Json) -> None:
        self._measurements += 1
        self._measured_at = max(self._measured_at, time)  # the clocks of two attempts' nodes may disagree
        for name, value in values.items():
            if name not in self.system and len(self.system) < _MAX_SYSTEM_SERIES:
                self.system[name] = Series(min(self._limits.points, _MAX_SYSTEM_POINTS))
            number = _number(value)
            if name in self.system and number is not None:
                self.system[name].add(self._measurements, self._measured_at, number)

    def go_back(self, path: str | None) -> Position | None:
        """Move what came after a checkpoint to `lost`, and return its position. A path of None is the beginning."""
        last = self.last
        if last is None or self._last_line is None:
            return None
        self._reached = self._reached or last
        beginning = Position(0, 0, self._started_at, last.attempt)
        saved = roll_back(self.saved, path, beginning, last)
        parts = {name: series.cut(saved.row) for name, series in self.series.items()}
        lost = {name: part for name, part in parts.items() if part}
        if lost:
            self.lost.append(lost)
        self.rows = saved.row
        self._last_line = {**self._last_line, "step": saved.step}
        for unit, rate in self.rates.items():
            rate.go_back(saved.counts.get(unit))
        return saved

    def resume(self, line: Json) -> None:
        """Take the line which says that workers have started."""
        path = line["resumed"]
        time = line["time"]
        attempt = line["attempt"]
        saved = self.go_back(path)
        if saved and self._reached:
            self.resumes.append(WorkerStart(time, attempt, saved, self._reached))
            if path in self.saved:  # so that a second resume from it counts only the time from now as lost
                self.saved[path] = replace(saved, time=time, attempt=attempt)
            self._last_line = {**line, "step": saved.step}
        self.measure(time, dict.fromkeys(self.system, math.nan))  # a gap, as nothing ran meanwhile
        self._reached = None
        self._started_at = time
        self.first_start = min(self.first_start, time)
        self.attempt = attempt

    def _note_save(self, path: str, kept: Container[str]) -> None:
        assert self.last is not None
        self.saved[path] = self.last
        if len(self.saved) > self._limits.saves:
            oldest_dropped = next((saved for saved in self.saved if saved not in kept), "")
            self.saved.pop(oldest_dropped, None)

    def _count(self, line: Json) -> None:
        metrics = line["metrics"]
        is_report = line["index"] is not None
        if not is_report or "step" in metrics or "global_step" in metrics:
            self.counts_steps = True
            self.rates["step"].note(line["time"], line["step"], ends_a_unit=False)
        if type(metrics.get("epoch")) in (int, float):
            self.counts_epochs = True
            self.rates["epoch"].note(line["time"], metrics["epoch"], ends_a_unit=is_report and not self.counts_steps)


class Curves:
    """The histories of a run's trials. In a Ray program, each stage has its own."""

    def __init__(self, ranking_metric: str | None, kept: Container[str]) -> None:
        self.histories: dict[str, TrialHistory] = {}
        self.names: dict[str, None] = {}
        """The metrics that have curves, in the order in which they came."""
        self.kept = kept
        """The paths of the checkpoints that the run can still be rewound to."""
        self.left_out = False
        """Whether there were more metrics or trials than are kept."""
        if ranking_metric:
            self.names[ranking_metric] = None

    @property
    def training(self) -> TrialHistory:
        """The history of a run that is no sweep. It is empty until the first line."""
        return self.histories.get(NO_TRIAL) or TrialHistory()

    def add(self, line: Json) -> None:
        trial = line["trial"]
        if trial not in self.histories:
            if len(self.histories) >= MAX_TRIALS:
                self.left_out = True
                return
            self.histories[trial] = TrialHistory(trial)
        history = self.histories[trial]
        if "system" in line:
            history.measure(line["time"], line["system"])
        elif "resumed" in line:
            history.resume(line)
        else:
            history.add(line, self._numbers(line["metrics"]), self.kept)

    def _numbers(self, metrics: Json) -> dict[str, float]:
        numbers = {}
        for name, value in metrics.items():
            if type(value) is dict and value:
                numbers.update(self._numbers(flatten({name: value})))
                continue
            number = _number(value)
            if number is None or name in STEP_METRICS:
                continue
            if name in self.names or len(self.names) < MAX_METRICS:
                self.names[name] = None
                numbers[name] = number
            else:
                self.left_out = True
        return numbers


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    if type(value) is int and value.bit_length() >= 1024:
        return math.inf
    if type(value) is int or value in NOT_FINITE:
        return float(value)
    return None
