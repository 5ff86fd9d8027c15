"""How far a training's count of steps or epochs has come, and how fast."""


class Rate:
    def __init__(self) -> None:
        self.count: float | None = None
        self.lags = False
        """Whether the counter starts at 0 and names the current step or epoch, so that it ends one short."""
        self._offset = 0
        self._first: tuple[float, float] | None = None
        """The time and the count when the workers that now run first reported."""
        self._changed_at = 0.0

    def note(self, time: float, count: float, ends_a_unit: bool) -> None:
        if self.count is None and count == 0:
            self._offset = int(ends_a_unit)  # the report of epoch 0 says that one epoch is done
            self.lags = not ends_a_unit
        count += self._offset
        if self._first is None:
            self._first = time, count
        if count != self.count:
            self._changed_at = time
        self.count = count

    def go_back(self, count: float | None) -> None:
        """Count from a checkpoint, and measure the pace anew."""
        self.count = count
        self._first = None

    def per_second(self) -> float:
        """The pace since the workers last started, or 0 while it is unknown."""
        if self._first is None or self.count is None:
            return 0.0
        first_time, first_count = self._first
        if self._changed_at <= first_time or self.count <= first_count:
            return 0.0
        return (self.count - first_count) / (self._changed_at - first_time)
