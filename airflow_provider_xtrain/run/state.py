"""A run's state: what its journal's entries add up to."""

from dataclasses import dataclass, field

from .entries import (
    SWEEP_STATE,
    Checkpoint,
    Claim,
    Closed,
    Commit,
    Damaged,
    Delivered,
    Ended,
    Entry,
    Finished,
    GaveUp,
    Pin,
    Prune,
    Released,
    Restart,
    Trial,
    TrialUpdate,
)
from .outcome import Outcome
from .spec import Spec
from .values import Json, build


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
    restarts: list[Restart] = field(default_factory=list)
    outcome: Outcome | None = None
    ended: float | None = None
    named_cluster: bool = False
    label: str = ""
    hidden_stdlib_modules: list[str] = field(default_factory=list)
    releases: int = 0
    """How often a watcher has released its lease on the job."""

    has_secrets: bool = False

    def restarts_as_json(self) -> list[Json]:
        return [{"time": restart.time, **restart.own_fields()} for restart in self.restarts]


@dataclass
class State:
    length: int = 0
    """How many entries were applied."""

    run_id: str = ""
    spec: Spec | None = None
    attempts: list[Attempt] = field(default_factory=list)
    checkpoints: dict[str, list[Checkpoint]] = field(default_factory=dict)
    """The committed checkpoints that are still kept, by trial, oldest first."""

    pins: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    trials: dict[str, Trial] = field(default_factory=dict)
    result: Json | None = None
    delivered: Delivered | None = None
    gave_up: str | None = None
    """Why the task failed with no retry left, until a clear starts another attempt."""

    closed: bool = False

    @property
    def attempt(self) -> Attempt | None:
        """The newest attempt."""
        return self.attempts[-1] if self.attempts else None

    @property
    def claimed_spec(self) -> Spec:
        """`spec`, of a run that is known to have an attempt."""
        assert self.spec is not None
        return self.spec

    def is_live(self, attempt: int) -> bool:
        """Whether this attempt may still write: it is the newest, and has not ended."""
        return not self.closed and len(self.attempts) == attempt and self.attempts[-1].outcome is None

    def kept(self, trial: str | None = None) -> list[Checkpoint]:
        """The training's checkpoints that exist: one trial's, oldest first, or all trials'."""
        if trial is not None:
            return list(self.checkpoints.get(trial, []))
        return [one for name, some in list(self.checkpoints.items()) if name != SWEEP_STATE for one in some]

    def apply(self, entry: Entry) -> None:
        match entry:
            case Claim():
                number = len(self.attempts) + 1
                self.run_id, self.spec, self.gave_up = self.run_id or entry.id, entry.spec, None
                self._end(entry, Outcome("stopped", f"replaced by attempt {number}"))
                derived = {"number": number, "started": entry.time, "has_secrets": bool(entry.spec.secret_env)}
                self.attempts.append(build(Attempt, vars(entry) | derived))
            case Commit(checkpoint):
                self._forget(checkpoint.trial, entry.dropped)
                self.checkpoints.setdefault(checkpoint.trial, []).append(checkpoint)
            case Damaged():
                self._forget(entry.trial, entry.paths)
                self.damaged += entry.paths
            case Pin():
                self.pins.append(entry.path)
            case Prune():
                self.pins = [path for path in self.pins if path not in entry.unpinned]
                for name in list(self.checkpoints):
                    self._forget(name, entry.dropped)
            case TrialUpdate(trial):
                self.trials[trial.id] = trial
                if entry.reset:
                    self.checkpoints.pop(trial.id, None)
            case Restart():
                self.attempts[-1].restarts.append(Restart(**entry.own_fields(), time=entry.time))
            case Released():
                self.attempts[-1].releases += 1
            case Ended():
                self._end(entry, entry.outcome)
            case Finished():
                self.result = entry.result
                self._end(entry, Outcome("finished", "the training finished"))
            case Delivered():
                self.delivered = Delivered(**entry.own_fields())
            case GaveUp():
                self.gave_up = entry.message
            case Closed():
                self.closed = True
                self._end(entry, Outcome("stopped", "a new generation began"))
        self.length += 1

    def _forget(self, trial: str, paths: list[str]) -> None:
        if paths:
            gone = set(paths)
            self.checkpoints[trial] = [one for one in self.checkpoints.get(trial, []) if one.path not in gone]

    def _end(self, entry: Entry, outcome: Outcome) -> None:
        if self.attempt and self.attempt.outcome is None:
            self.attempt.outcome, self.attempt.ended = outcome, entry.time
