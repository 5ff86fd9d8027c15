"""The metrics that a run reported, over all its attempts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from ..errors import DivergedError
from ..journal.entries import NO_TRIAL
from ..journal.folder import Run
from ..journal.state import chosen_stage
from ..losses import lasting_divergence
from ..values import Json, build
from .chunks import Chunks

STEP_METRICS = ("step", "global_step", "epoch")
P = TypeVar("P")


@dataclass(frozen=True)
class Row:
    step: int
    metrics: Json
    time: float
    attempt: int
    trial: str = NO_TRIAL
    index: int | None = None
    """Its position among the trial's reports, from 1. None for a line of `Loop.log`, which is not a report."""

    seconds: float = 0.0
    checkpoint: str | None = None
    """The path of the checkpoint reported with it, which may never have been committed."""


def step_of(metrics: Json, index: int) -> int:
    """The training's own counter if it reports one, else the number of reports."""
    counters = (metrics.get(name) for name in STEP_METRICS)
    return next((value for value in counters if type(value) is int), index)


def read_lines(run: Run, stage: int | None = None) -> Iterator[Json]:
    """Yields rows as they were written, with a `resumed` line wherever workers started, or will after a rewind.

    In a Ray program it yields the rows of one stage, by default the current one.
    """
    state = chosen_stage(run.journal.read(), stage)
    last_with_lines = 0
    for attempt in state.attempts:
        if (state.stage_id, attempt.number) in state.undone_attempts:
            continue
        for data in Chunks(run.store, attempt.number, "metrics").read_all():
            for line in _rows_and_starts(data, state.stage_id):
                last_with_lines = attempt.number
                yield line
    rewind = state.rewind_since(last_with_lines)
    if rewind:
        yield {
            "resumed": rewind["resumed"],
            "trial": NO_TRIAL,
            "time": rewind["time"],
            "attempt": rewind["after_attempt"],
        }


def _rows_and_starts(chunk: bytes, stage_id: int) -> list[Json]:
    """A chunk's lines, without those of other stages and those of system metrics."""
    lines = map(json.loads, chunk.splitlines())
    return [line for line in lines if line.get("stage", 0) == stage_id and "system" not in line]


def rows_around(run: Run, checkpoint: str, most_before: int) -> tuple[list[Row], list[Row]]:
    """A training's last rows up to a checkpoint, and those that the same workers reported after it.

    The history is read from its end, so the cost does not grow with the run's length.
    """
    before: list[Row] = []
    after: list[Row] = []
    attempt = int(checkpoint.split("/")[1])
    for line in _lines_newest_first(run, attempt, most_chunks=100):
        if "resumed" in line and before:
            break
        if "resumed" in line:
            after.clear()
        elif before or line["checkpoint"] == checkpoint:
            before.append(build(Row, line))
        else:
            after.append(build(Row, line))
        if len(before) == most_before:
            break
    if not before:
        return [], []
    return before[::-1], after[::-1]


def _lines_newest_first(run: Run, attempt: int, most_chunks: int) -> Iterator[Json]:
    chunks = Chunks(run.store, attempt, "metrics")
    for number in range(chunks.count(), 0, -1)[:most_chunks]:
        yield from reversed(_rows_and_starts(chunks.read(number) or b"", run.journal.state.stage_id))


def roll_back(saved: dict[str, P], resumed: str | None, start: P, end: P) -> P:
    """The position in a trial's history from which training goes on after workers start. Later rows were lost.

    `saved` has each checkpoint's position by its path, oldest first, and loses those after the returned position.
    `resumed` is the checkpoint that the workers loaded, or None. One that is not in `saved`, such as another trial's
    in population-based training, loses nothing.
    """
    if resumed is not None and resumed not in saved:
        return end
    while saved and next(reversed(saved)) != resumed:
        saved.popitem()
    return start if resumed is None else saved[resumed]


def surviving(lines: Iterable[Json]) -> dict[str, list[Row]]:
    """Each trial's rows, without those that were trained again because no checkpoint had saved them."""
    trials: dict[str, list[Row]] = {}
    row_counts: dict[str, dict[str, int]] = defaultdict(dict)
    for line in lines:
        rows = trials.setdefault(line["trial"], [])
        saved = row_counts[line["trial"]]
        if "resumed" in line:
            kept_count = roll_back(saved, line["resumed"], 0, len(rows))
            del rows[kept_count:]
        else:
            row = build(Row, line)
            rows.append(row)
            if row.checkpoint:
                saved[row.checkpoint] = len(rows)
    return trials


def lasting_divergences(run: Run) -> dict[str, tuple[str, int]]:
    """Returns, by trial, the loss that has turned NaN or infinite and stayed so, and since which step."""
    divergences = {}
    for trial, rows in surviving(read_lines(run)).items():
        divergence = lasting_divergence((row.step, row.metrics) for row in rows)
        if divergence:
            divergences[trial] = divergence
    return divergences


def require_finite_ending(run: Run) -> None:
    divergence = lasting_divergences(run).get(NO_TRIAL)
    if divergence:
        name, step = divergence
        raise DivergedError(f"{name} has been NaN or infinite since step {step}, and the training ended so.")


def one_for_each_step(rows: Iterable[Row]) -> list[Row]:
    """Joins the rows of each step. `Loop` logs a step in several calls, and repeats the metrics when it reports."""
    joined: list[Row] = []
    logged = False
    for row in rows:
        logged = logged or row.index is None
        if logged and joined and joined[-1].step == row.step:
            earlier = joined.pop().metrics
            metrics = row.metrics | earlier
            if not row.index:  # a logged value replaces an earlier one, and a report's repeated value does not
                metrics |= row.metrics
            row = replace(row, metrics=metrics)
        joined.append(row)
    return joined
