"""The files through which the job's processes on the head node talk: the driver, the controller and a Ray program."""

import math
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...run.failures.outcome import Outcome
from ...run.history.time_spent import TimeSpent
from ...run.logs import ignoring
from ...run.values import Json


@dataclass(frozen=True)
class ExitReport:
    result: Json | Outcome
    """The training's result, or why there is none."""

    crashed: bool = False
    """The controller, the coordinator or a Ray program's process died, so a new controller may do better."""


@dataclass(frozen=True)
class ControllerStatus:
    phase: str = "starting"
    phase_detail: str = ""
    time_spent: TimeSpent = field(default_factory=TimeSpent)


class ControllerFiles:
    """Each start of the controller has a folder of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.status = folder / "status"
        """The `ControllerStatus`, which the controller writes twice a second."""
        self.exit_report = folder / "exit-report"
        self.program_report = folder / "program-report"
        """The result that the attempt has if its Ray program exits now."""
        self.finish = folder / "finish"
        """The driver creates this to have the controller end the training early, as a success."""
        self.cancel = folder / "cancel"
        """The controller creates this to end the workers and a Ray program."""

    def read_status(self) -> ControllerStatus:
        return read_value(self.status) or ControllerStatus()

    def status_age(self) -> float:
        with ignoring(OSError):
            return time.time() - self.status.stat().st_mtime
        return math.inf


def write_value(path: Path, value: object) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def read_value(path: Path) -> Any:
    """None if the file has not been written."""
    return pickle.loads(path.read_bytes()) if path.exists() else None
