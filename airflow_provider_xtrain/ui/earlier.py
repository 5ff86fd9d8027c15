"""An earlier run of the same task, as the page lays it over this one."""

import json

from ..run.entries import NO_TRIAL
from ..run.spec import Spec
from ..run.values import Json, flatten
from .overview import line_of
from .reader import RunReader

_MAX_DIFFERENCES = 12
_SETTINGS = ("entrypoint", "script", "args", "num_workers", "use_gpu", "resources_per_worker", "trainer")


def earlier_run(reader: RunReader, run_id: str, later: RunReader) -> Json | None:
    """None if its curves are not by step, as those of a sweep."""
    state, track = reader.run.journal.state, reader.curves_of(reader.run.journal.state).tracks.get(NO_TRIAL)
    if track is None or not track.steps_rise:
        return None
    now = later.run.journal.state
    theirs, ours = (
        _settings(state.claimed_spec, state.attempts[-1].code),
        _settings(now.claimed_spec, now.attempts[-1].code),
    )
    different = [name for name in ours | theirs if theirs.get(name) != ours.get(name)]
    return {
        "run_id": run_id,
        "is_source": now.source.startswith(f"{reader.run.uri}/"),
        "differences": [
            {"name": name[:200], "then": _text(theirs, name), "now": _text(ours, name)}
            for name in different[:_MAX_DIFFERENCES]
        ],
        "more_differences": max(len(different) - _MAX_DIFFERENCES, 0),
        "lines": {
            name: line_of(one, by_step=True) for name, one in track.series.items() if name in later.curves_of(now).names
        },
    }


def _settings(spec: Spec, code: str) -> Json:
    given = {name: getattr(spec, name) for name in _SETTINGS}
    return flatten({"config": spec.config, "datasets": spec.datasets}, ".") | given | {"code": code[:8]}


def _text(settings: Json, name: str) -> str:
    return json.dumps(settings[name], ensure_ascii=False)[:200] if name in settings else "unset"
