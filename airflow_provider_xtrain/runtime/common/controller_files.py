"""The files in which the controller process tells the driver what it is doing, and how the training ended."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path

from ...run.failures.outcome import Outcome
from ...run.history.time_spent import TimeSpent
from ...run.logs import ignoring
from ...run.values import Json, build, encode

PHASE_FILE = "phase.json"
TIME_FILE = "time-spent.json"
FINISH_FILE = "finish"
"""The driver creates this file to have the controller end the training early, as a success."""


@dataclass(frozen=True)
class ExitReport:
    result: Json | Outcome
    """The training's result, or why there is none."""

    crashed: bool = False
    """The controller or the coordinator failed, so a new controller may do better."""

    def write(self, path: Path) -> None:
        path.write_bytes(encode({**vars(self), "finished": not isinstance(self.result, Outcome)}))

    @classmethod
    def read(cls, path: Path) -> ExitReport:
        fields = json.loads(path.read_bytes())
        result = fields["result"] if fields["finished"] else build(Outcome, fields["result"])
        return cls(result, fields["crashed"])


def write_phase(path: Path, phase: str, detail: str = "") -> None:
    with ignoring(OSError):
        path.write_bytes(encode({"phase": phase, "phase_detail": detail}))


def read_phase(path: Path) -> Json:
    with ignoring(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {"phase": "starting"}


def phase_age(path: Path) -> float:
    """Seconds since the phase was last written."""
    with ignoring(OSError):
        return time.time() - path.stat().st_mtime
    return math.inf


def write_time_spent(path: Path, spent: TimeSpent) -> None:
    with ignoring(OSError):
        draft = path.with_suffix(".new")
        draft.write_bytes(encode(vars(spent)))
        draft.replace(path)


def read_time_spent(path: Path) -> TimeSpent:
    with ignoring(OSError):
        return build(TimeSpent, json.loads(path.read_bytes()))
    return TimeSpent()
