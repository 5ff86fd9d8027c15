"""The metrics that a run reported, over all its attempts."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from .chunks import Chunks
from .entries import NO_TRIAL
from .folder import Run
from .values import Json, build


@dataclass(frozen=True)
class Row:
    step: int
    metrics: Json
    time: float
    attempt: int
    trial: str = NO_TRIAL
    index: int | None = None
    """Its place among the trial's reports, from 1. None for a line of `Loop.log`, which is not a report."""

    seconds: float = 0.0
    checkpoint: str | None = None
    """The path of the checkpoint reported with it, which may never have been committed."""


def step_of(metrics: Json, index: int) -> int:
    """The training's own counter if it reports one, else the number of reports."""
    counters = (metrics.get(name) for name in ("step", "global_step", "epoch"))
    return next((value for value in counters if type(value) is int), index)


def read_lines(run: Run) -> Iterator[Json]:
    """Rows as they were written, with a `resumed` line wherever workers started."""
    for attempt in run.journal.read().attempts:
        for _, data in Chunks(run.store, attempt.number, "metrics").after(0):
            yield from map(json.loads, data.splitlines())


def surviving(lines: Iterable[Json]) -> dict[str, list[Row]]:
    """Each trial's rows, less those that were trained again because no checkpoint had saved them."""
    trials: dict[str, list[Row]] = {}
    for line in lines:
        rows = trials.setdefault(line["trial"], [])
        if "resumed" not in line:
            rows.append(build(Row, line))
        elif line["resumed"] is None:
            rows.clear()
        else:
            saved = (place for place in range(len(rows), 0, -1) if rows[place - 1].checkpoint == line["resumed"])
            del rows[next(saved, len(rows)) :]
    return trials


def one_for_each_step(rows: Iterable[Row]) -> list[Row]:
    """`Loop` logs a step in pieces, and repeats the latest metrics when it reports. Those become one row."""
    joined: list[Row] = []
    logged = False
    for row in rows:
        logged = logged or row.index is None
        if logged and joined and joined[-1].step == row.step:
            row = replace(row, metrics={**row.metrics, **joined.pop().metrics, **({} if row.index else row.metrics)})
        joined.append(row)
    return joined
