"""The file in which the controller process tells the driver how the training ended."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from ...run.outcome import Outcome
from ...run.values import Json, build, encode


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
        return cls(fields["result"] if fields["finished"] else build(Outcome, fields["result"]), fields["crashed"])
