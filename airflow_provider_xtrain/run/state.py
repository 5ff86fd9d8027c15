"""What a journal's entries add up to. docs/format.md describes each entry."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from .outcome import Outcome
from .spec import Spec
from .values import Json, build

NO_TRIAL = ""
"""The trial id of a run that is not a sweep."""

SWEEP_STATE = "tune-state"
"""The trial id under which a sweep commits Tune's own state."""

Manifest = dict[str, Json]
"""Each file's `size` and `sha256`, by its path inside the checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: str
    """Its folder, from the root of the run."""

    files: Manifest
    metrics: Json
    step: int
    index: int
    """How many reports lead up to it."""

    seconds: float = 0.0
    """How much training time leads up to it."""

    trial: str = NO_TRIAL
    origin: str | None = None
    """In population-based training, names the copy of another trial that it descends from."""


@dataclass
class Attempt:
    number: int
    job_id: str
    cluster: str
    fingerprint: str
    """A digest of all that the job was given: spec, code and environment."""

    code: str
    try_number: int
    started: float
    restarts: list[Json] = field(default_factory=list)
    ending: Outcome | None = None
    ended: float | None = None


@dataclass(frozen=True)
class Trial:
    id: str
    status: Literal["running", "finished", "errored"]
    params: Json
    """The values drawn from the search space."""

    metrics: Json = field(default_factory=dict)
    iterations: int = 0
    error: str | None = None


@dataclass
class State:
    length: int = 0
    run_id: str = ""
    spec: Spec | None = None
    attempts: list[Attempt] = field(default_factory=list)
    checkpoints: dict[str, list[Checkpoint]] = field(default_factory=dict)
    """Those still kept, by trial, oldest first."""

    pins: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    trials: dict[str, Trial] = field(default_factory=dict)
    result: Json | None = None
    delivered: Json | None = None
    gave_up: str | None = None
    """Why the task failed with no retry left, until a clear starts another attempt."""

    closed: bool = False

    @property
    def attempt(self) -> Attempt | None:
        """The newest attempt."""
        return self.attempts[-1] if self.attempts else None

    def is_live(self, attempt: int) -> bool:
        """Whether this attempt may still write."""
        return not self.closed and len(self.attempts) == attempt and self.attempts[-1].ending is None

    def kept(self, trial: str | None = None) -> list[Checkpoint]:
        """The training's checkpoints that exist: one trial's, oldest first, or everyone's."""
        if trial is not None:
            return list(self.checkpoints.get(trial, []))
        return [one for name, some in list(self.checkpoints.items()) if name != SWEEP_STATE for one in some]

    def apply(self, entry: Json) -> None:
        match entry["kind"]:
            case "claim":
                self.run_id = self.run_id or entry["id"]
                self.spec, self.gave_up = Spec.from_json(entry["spec"]), None
                self._end(entry, Outcome("stopped", f"replaced by attempt {entry['attempt']}"))
                self.attempts.append(build(Attempt, {**entry, "number": entry["attempt"], "started": entry["time"]}))
            case "checkpoint":
                checkpoint = build(Checkpoint, entry)
                self._forget(checkpoint.trial, entry["dropped"])
                self.checkpoints.setdefault(checkpoint.trial, []).append(checkpoint)
            case "damaged":
                self._forget(entry["trial"], entry["paths"])
                self.damaged += entry["paths"]
            case "pin":
                self.pins.append(entry["path"])
            case "prune":
                self.pins = [path for path in self.pins if path not in entry["unpinned"]]
                for trial in list(self.checkpoints):
                    self._forget(trial, entry["dropped"])
            case "trial":
                self.trials[entry["trial"]] = build(Trial, {**entry, "id": entry["trial"]})
                if entry.get("reset"):
                    self.checkpoints.pop(entry["trial"], None)
            case "restart":
                self.attempts[-1].restarts.append({key: entry[key] for key in ("time", "trial", "cause", "message")})
            case "outcome":
                self._end(entry, build(Outcome, entry))
            case "result":
                self.result = entry["result"]
                self._end(entry, Outcome("finished", "the training finished"))
            case "delivered":
                self.delivered = {key: entry[key] for key in ("try_number", "clears", "dag_run") if key in entry}
            case "gave_up":
                self.gave_up = entry["message"]
            case "closed":
                self.closed = True
                self._end(entry, Outcome("stopped", "a new generation began"))
        self.length += 1

    def _forget(self, trial: str, paths: list[str]) -> None:
        if paths:
            gone = set(paths)
            self.checkpoints[trial] = [one for one in self.checkpoints.get(trial, []) if one.path not in gone]

    def _end(self, entry: Json, ending: Outcome) -> None:
        if self.attempt and self.attempt.ending is None:
            self.attempt.ending, self.attempt.ended = ending, entry["time"]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> State:
        state = build(cls, fields)
        state.spec = fields["spec"] and Spec.from_json(fields["spec"])
        state.attempts = [
            build(Attempt, {**one, "ending": one["ending"] and build(Outcome, one["ending"])})
            for one in fields["attempts"]
        ]
        state.checkpoints = {
            trial: [build(Checkpoint, one) for one in some] for trial, some in fields["checkpoints"].items()
        }
        state.trials = {name: build(Trial, one) for name, one in fields["trials"].items()}
        return state
