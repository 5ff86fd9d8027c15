"""One metric's points, in bounded memory."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right


class Series:
    """A curve that thins itself. Each stretch keeps its lowest and its highest point, so that spikes stay visible."""

    __slots__ = ("_most", "_stretch", "rows", "steps", "values")

    def __init__(self, most: int) -> None:
        self._most = most
        self._stretch = 1
        self.rows = array("d")
        """Each point's place among its trial's rows. Unlike steps, these always rise."""
        self.steps = array("d")
        self.values = array("d")

    def add(self, row: int, step: float, value: float) -> None:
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
        start = max(kept - 1, 0)
        lost = Series(self._most)
        lost.rows = self.rows[start:]
        lost.steps = self.steps[start:]
        lost.values = self.values[start:]
        del self.rows[kept:], self.steps[kept:], self.values[kept:]
        self._stretch = 1
        return lost

    def _thin(self) -> None:
        while (self.rows[-1] - self.rows[0]) / self._stretch > self._most / 4:
            self._stretch *= 2
        chosen = {0, len(self.rows) - 1}
        start = 0
        while start < len(self.rows):
            last_row = (self.rows[start] // self._stretch + 1) * self._stretch - 1
            end = bisect_right(self.rows, last_row, start)
            chosen.update(self._extremes(start, end))
            start = end
        places = sorted(chosen)
        self.rows = array("d", [self.rows[place] for place in places])
        self.steps = array("d", [self.steps[place] for place in places])
        self.values = array("d", [self.values[place] for place in places])

    def _extremes(self, start: int, end: int) -> list[int]:
        """The places of a stretch's lowest value, its highest, and its first that is not finite."""
        part = self.values[start:end]
        if math.isfinite(sum(part)):
            return [start + part.index(min(part)), start + part.index(max(part))]
        finite = [place for place in range(start, end) if math.isfinite(self.values[place])]
        others = [place for place in range(start, end) if not math.isfinite(self.values[place])]
        by_value = sorted(finite, key=self.values.__getitem__)
        return [*by_value[:1], *by_value[-1:], *others[:1]]
