"""One metric's points, in bounded memory."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right


class Series:
    """Once there are too many points, each stretch keeps its lowest and its highest, so that spikes stay visible."""

    __slots__ = ("_most", "_stretch", "rows", "steps", "values")

    def __init__(self, most: int) -> None:
        self._most = most
        self._stretch = 1
        self.rows = array("d")
        """Each point's place among its trial's rows. Unlike steps, these always rise."""
        self.steps = array("d")
        self.values = array("d")

    def add(self, row: int, step: int, value: float) -> None:
        self.steps.append(step)
        self.rows.append(row)
        self.values.append(value)
        if len(self.rows) > self._most:
            self._thin()

    def cut(self, row: int) -> Series | None:
        """Remove the points after a row. Returns them, led by the last point that stays."""
        kept = bisect_right(self.rows, row)
        if kept == len(self.rows):
            return None
        lost, start = Series(self._most), max(kept - 1, 0)
        lost.rows, lost.steps, lost.values = self.rows[start:], self.steps[start:], self.values[start:]
        del self.rows[kept:], self.steps[kept:], self.values[kept:]
        self._stretch = 1
        return lost

    def _thin(self) -> None:
        while (self.rows[-1] - self.rows[0]) / self._stretch > self._most / 4:
            self._stretch *= 2
        chosen, start = {0, len(self.rows) - 1}, 0
        while start < len(self.rows):
            end = bisect_right(self.rows, (self.rows[start] // self._stretch + 1) * self._stretch - 1, start)
            chosen.update(self._extremes(start, end))
            start = end
        places = sorted(chosen)
        self.rows, self.steps, self.values = (
            array("d", [column[place] for place in places]) for column in (self.rows, self.steps, self.values)
        )

    def _extremes(self, start: int, end: int) -> list[int]:
        part = self.values[start:end]
        if math.isfinite(sum(part)):
            return [start + part.index(min(part)), start + part.index(max(part))]
        finite = [place for place in range(start, end) if math.isfinite(self.values[place])]
        others = [place for place in range(start, end) if not math.isfinite(self.values[place])]
        by_value = sorted(finite, key=self.values.__getitem__)
        return [*by_value[:1], *by_value[-1:], *others[:1]]
