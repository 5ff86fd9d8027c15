"""A run's settings and metrics as the cells of a table: flat, short, and few enough."""

import json
from itertools import islice
from typing import Any

from ..run.failures.outcome import shorten
from ..run.history.rows import STEP_METRICS
from ..run.journal.state import State
from ..run.values import Json, flatten, plain
from .curves import MAX_METRICS

_MAX_TEXT_LENGTH = 300
_MAX_SETTINGS = 200


def cell(value: Any) -> Any:
    """Numbers, booleans and None stay as they are. Any other value becomes a short text."""
    value = plain(value)
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return shorten(value, _MAX_TEXT_LENGTH)


def cells(values: Json, most: int) -> Json:
    return {name[:_MAX_TEXT_LENGTH]: cell(value) for name, value in islice(values.items(), most)}


def metric_cells(metrics: Json) -> Json:
    """The metrics without the counters of steps and epochs."""
    measured = {name: value for name, value in flatten(metrics).items() if name not in STEP_METRICS}
    return cells(measured, MAX_METRICS)


def settings_of(state: State) -> Json:
    """What the run was told to do, under names such as `config.lr`, `args.lr` and `search_space.lr`."""
    spec = state.claimed_spec
    settings = spec.identity()
    if state.stage:
        settings |= state.stage.settings
    elif spec.sweep:
        settings |= spec.search()
        del settings["operator"]
    settings |= {"num_workers": spec.num_workers, "use_gpu": spec.use_gpu}
    settings["code"] = state.attempts[-1].code[:8]
    is_set = {name: value for name, value in settings.items() if value is not None and value != ""}
    return cells(is_set, _MAX_SETTINGS)
