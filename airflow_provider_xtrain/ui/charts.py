"""The lines of the page's charts."""

import math
from collections.abc import Sequence

from ..run.journal.entries import NO_TRIAL
from ..run.values import Json, plain
from .curves import Curves, TrialHistory
from .series import Series


def axis_of(histories: Sequence[TrialHistory]) -> str:
    """What the metrics are drawn against: "step", "epoch", or "report" if the steps do not rise."""
    if not all(history.steps_rise for history in histories):
        return "report"
    if any(history.counts_epochs and not history.counts_steps for history in histories):
        return "epoch"
    return "step"


def metric_charts(curves: Curves, drawn: Sequence[str], by_step: bool) -> list[Json]:
    """A chart for each metric, with a line for each drawn trial."""
    histories = {trial: curves.histories[trial] for trial in drawn if trial in curves.histories}
    charts = []
    for name in curves.names:
        lines = []
        lost = []
        for trial, history in histories.items():
            if name in history.series:
                lines.append({"label": trial, **_line(history.series[name], by_step)})
            lost += [_line(part[name], by_step) for part in history.lost if name in part]
        if lines:
            last = plain(curves.training.latest_values().get(name))
            charts.append({"name": name, "lines": lines, "lost": lost, "last": last})
    return charts


def system_charts(curves: Curves, drawn: Sequence[str], began: float) -> list[Json]:
    """Charts of what the job measured, by seconds since `began`. `gpu_use/a:0` is the line `a:0` of `gpu_use`."""
    lines: dict[str, list[Json]] = {}
    for trial in dict.fromkeys([NO_TRIAL, *drawn]):
        history = curves.histories.get(trial) or TrialHistory()
        for key, series in history.system.items():
            name, _, part = key.partition("/")
            seconds = [round(time - began, 3) for time in series.steps]
            line = {"label": f"{trial} {part}".strip(), "x": seconds, "y": _values(series)}
            lines.setdefault(name, []).append(line)
    return [{"name": name, "lines": lines[name], "lost": [], "last": None} for name in lines]


def _line(series: Series, by_step: bool) -> Json:
    places = series.steps if by_step else series.rows
    return {"x": [int(place) for place in places], "y": _values(series)}


def _values(series: Series) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in series.values]
