"""Judges a resume: the steps that were lost are trained again, so their metrics can be compared."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..arguments.metric_names import usual_mode
from ..values import Json, flatten
from .rows import Row

STEPS_COMPARED = 10
ROWS_FOR_NOISE = 50
"""How many rows from before the checkpoint are used to measure the run's own noise."""

_VALUES_FOR_NOISE = 5
_LEARNING_RATE = re.compile(r"(?<![a-z])(lr|learning[-_ ]?rate)(?![a-z])", re.IGNORECASE)
_NOT_OF_THE_MODEL = re.compile(
    r"time|sec|speed|rate$|per[-_]|/s$|throughput|elapsed|duration|mem|flop|mfu|pid|attempt|"
    r"(?<![a-z])(eta|m?s|dt|fps|step|epoch|iter(ation)?)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Difference:
    metric: str
    step: int
    lost: float
    again: float


class ResumeCheck:
    """`earlier` has rows up to the checkpoint, and `lost` those that followed it before the failure."""

    def __init__(self, earlier: Sequence[Row], lost: Sequence[Row], metric: str | None) -> None:
        self._earlier = _series(earlier)
        self._lost = _series(lost)
        self._names = _names_to_compare(set(self._lost), metric)
        lost_steps = list(dict.fromkeys(step for name in self._names for step, _ in self._lost[name]))
        self._last_step = max(lost_steps[:STEPS_COMPARED], default=None)
        self._seen: dict[str, int] = {}
        """How many lost values have been used, of each metric that was reported again."""
        self._is_exact = True
        self._compared = 0
        self._difference: _Difference | None = None
        self.has_started_over = False

    def add(self, row: Row) -> bool:
        """Takes a row of the resumed workers. Returns whether the verdict is final."""
        for name, value in _numbers(row.metrics).items():
            if name not in self._seen:
                self._seen[name] = 0
                self.has_started_over |= self._has_gone_back(name, row)
            if name in self._names:
                self._compare(name, row.step, value)
        if self.has_started_over or self._difference or self._last_step is None:
            return True
        return row.step >= self._last_step

    def verdict(self) -> Json:
        """Returns the `verdict`. If that is "differs", it adds `metric`, `step`, and the values `lost` and `again`."""
        if self.has_started_over:
            return {"verdict": "started over"}
        if self._difference:
            return {"verdict": "differs", **vars(self._difference)}
        if not self._compared:
            return {"verdict": "nothing to compare"}
        return {"verdict": "exact" if self._is_exact else "close"}

    def _has_gone_back(self, name: str, row: Row) -> bool:
        """Some code counts its steps from zero in each epoch, which the epoch or the other rows then show."""
        if name not in self._earlier:
            return False
        steps = [step for step, _ in (*self._earlier[name], *self._lost.get(name, []))]
        if steps != sorted(steps):
            return False
        epoch = _numbers(row.metrics).get("epoch")
        earlier_epochs = self._earlier.get("epoch")
        if epoch is not None and earlier_epochs and epoch > earlier_epochs[-1][1]:
            return False
        last_step, _ = self._earlier[name][-1]
        return row.step < last_step

    def _compare(self, name: str, step: int, again: float) -> None:
        lost_values = self._lost[name]
        for place in range(self._seen[name], len(lost_values)):
            lost_step, lost = lost_values[place]
            if lost_step == step:
                self._seen[name] = place + 1
                self._compared += 1
                self._is_exact &= again == lost
                if not math.isclose(again, lost, rel_tol=1e-6, abs_tol=self._tolerance(name, lost)):
                    self._difference = self._difference or _Difference(name, step, lost, again)
                return

    def _tolerance(self, name: str, lost: float) -> float:
        """Second differences measure the noise without the trend. Twice their size is five standard deviations."""
        if _LEARNING_RATE.search(name):
            return 0.0
        values = [value for _, value in (*self._earlier.get(name, []), *self._lost[name][:ROWS_FOR_NOISE])]
        changes = [after - before for before, after in pairwise(values)]
        bends = [after - before for before, after in pairwise(changes)]
        least = abs(lost) * (0.1 if len(values) < _VALUES_FOR_NOISE else 0.01)
        is_smooth = all(bend >= 0 for bend in bends) or all(bend <= 0 for bend in bends)
        if is_smooth:
            return least
        return max(least, 2 * math.hypot(*bends) / math.sqrt(len(bends)))


def describe_resume(resume: Json) -> str:
    """`resume` is a verdict with the checkpoint's step under `from_step`."""
    subject = f"The resume from step {resume['from_step']}"
    match resume["verdict"]:
        case "exact":
            return f"{subject} was exact: the steps that were trained again gave the same metrics."
        case "close":
            return f"{subject} was close: the steps that were trained again are within the run's own noise."
        case "differs":
            return (
                f"{subject} differs: {resume['metric']} at step {resume['step']} was {resume['lost']:.6g}, and is now "
                f"{resume['again']:.6g}. Unless you changed a setting, check that the optimizer, the schedule and the "
                "position in the data are saved and loaded."
            )
        case "started over":
            return f"{subject} started over: the code must load the checkpoint, and its step, when it begins."
        case _:
            return f"{subject} had nothing to compare: no reported step was trained again."


def _names_to_compare(names: set[str], metric: str | None) -> set[str]:
    """Times and speeds always differ, so other numbers count only if no name is known to measure the model."""
    of_the_model = {name for name in names if not _NOT_OF_THE_MODEL.search(name)}
    known = {name for name in of_the_model if name == metric or usual_mode(name)}
    return (known or of_the_model) | set(filter(_LEARNING_RATE.search, names))


def _series(rows: Sequence[Row]) -> dict[str, list[tuple[int, float]]]:
    """Each metric's steps and values. A `Loop` repeats a step's metrics as it saves, and those count once."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in _numbers(row.metrics).items():
            points = series.setdefault(name, [])
            if points[-1:] != [(row.step, value)]:
                points.append((row.step, value))
    return series


def _numbers(metrics: Json) -> dict[str, float]:
    return {name: value for name, value in flatten(metrics).items() if isinstance(value, int | float)}
