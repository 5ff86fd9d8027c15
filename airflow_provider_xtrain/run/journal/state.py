"""A run's state: what its journal's entries add up to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..arguments.spec import Spec
from ..errors import InputError
from ..failures.outcome import Outcome
from ..values import Json, build, plain
from .entries import (
    FORMAT,
    NO_TRIAL,
    SWEEP_STATE,
    Checkpoint,
    Claim,
    Closed,
    Commit,
    Damaged,
    Deleted,
    Delivered,
    Diverged,
    Ended,
    Entry,
    Finished,
    FinishRequested,
    GapSeen,
    GaveUp,
    NodeLeftOut,
    Pin,
    Prune,
    Released,
    Reopened,
    Restart,
    ResumeChecked,
    StageEntered,
    StageFinished,
    StopRequested,
    StragglerFound,
    Submission,
    Trial,
    TrialUpdate,
    Unprotected,
)
from .stage import Stage, Work

_NOTES_KEPT = 100


@dataclass(kw_only=True)
class Attempt(Submission):
    number: int
    started: float
    format: int = FORMAT
    has_secrets: bool = False
    restarts: list[Restart] = field(default_factory=list)
    outcome: Outcome | None = None
    ended: float | None = None
    releases: int = 0
    """How often a watcher has released its lease on the job."""

    finish_requested: bool = False
    stop_requested: bool = False
    advanced_at: float | None = None
    """When it last stored work: a checkpoint, a finished trial or a finished stage."""

    changed: dict[str, Json] = field(default_factory=dict)
    """The settings that differ from those of the attempt before, each with what it `was` and `is`."""

    def restarts_as_json(self) -> list[Json]:
        return [{"time": restart.time, **restart.own_fields()} for restart in self.restarts]


@dataclass
class State:
    length: int = 0
    """How many entries were applied."""

    run_id: str = ""
    spec: Spec | None = None
    attempts: list[Attempt] = field(default_factory=list)
    own_work: Work = field(default_factory=Work)
    """What a run without stages has stored."""

    stages: list[Stage] = field(default_factory=list)
    stage_number: int = 0
    """The current stage of a Ray program: the one that was last entered, or that gave the result."""

    pins: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    result: Json | None = None
    delivered: Delivered | None = None
    gave_up: str | None = None
    """Why the task failed with no retry left, until a clear starts another attempt."""

    closed: bool = False
    deleted: bool = False
    protected: dict[str, list[str]] = field(default_factory=dict)
    """Who protects each path."""

    abandoned: list[Checkpoint] = field(default_factory=list)
    """The checkpoints that a rewind left behind."""

    earlier_results: list[str] = field(default_factory=list)
    """The checkpoints that a result named before the run was reopened. Other tasks may still use them."""

    withdrawn: Json = field(default_factory=dict)
    """The `time` and the `best_checkpoint` of the last result before the run was reopened."""

    reopenings: list[Json] = field(default_factory=list)
    """For each: its `time`, the step that it was `rewound_to` or None, `after_attempt`, and the `stage`'s id.

    A rewind also has the paths that it `abandoned`, what had `diverged`, and once it is undone, `undone_after_attempt`.
    """

    source: str = ""
    """The other checkpoint that its first weights were loaded from."""

    resumes: list[Json] = field(default_factory=list)
    """The verdicts on the latest resumes, each with its `attempt` and `trial`."""

    longest_gap: float = 0.0
    """The longest `GapSeen`, from which the limit for hangs follows."""

    left_out_nodes: list[Json] = field(default_factory=list)
    """The fields of each `NodeLeftOut`, with its `attempt` and `time`."""

    stragglers: list[Json] = field(default_factory=list)
    """The fields of the latest `StragglerFound` entries, each with its `attempt`, `time` and `stage`."""

    @property
    def attempt(self) -> Attempt | None:
        """The newest attempt."""
        return self.attempts[-1] if self.attempts else None

    @property
    def claimed_spec(self) -> Spec:
        """The spec of a run that has an attempt. In a Ray program, it has the current stage's own settings."""
        assert self.spec is not None
        if self.stage:
            return Spec.from_json(vars(self.spec) | self.stage.overrides)
        return self.spec

    @property
    def stage(self) -> Stage | None:
        return self.stages[self.stage_number - 1] if self.stage_number else None

    @property
    def stage_id(self) -> int:
        """The `stage` of the lines in the metric history that count now."""
        return self.stage.id if self.stage else 0

    @property
    def work(self) -> Work:
        return self.stage.work if self.stage else self.own_work

    @property
    def checkpoints(self) -> dict[str, list[Checkpoint]]:
        return self.work.checkpoints

    @property
    def trials(self) -> dict[str, Trial]:
        return self.work.trials

    @property
    def diverged(self) -> dict[str, Json]:
        return self.work.diverged

    @property
    def has_work(self) -> bool:
        """Whether starting over would lose something."""
        has_finished_stage = any(stage.result is not None for stage in self.stages)
        return has_finished_stage or any(work.trials or work.kept() for work in self._all_work())

    @property
    def committed(self) -> list[Checkpoint]:
        """The checkpoints of all stages and trials that are still kept, with those of Tune's own state."""
        by_trial = [kept for work in self._all_work() for kept in list(work.checkpoints.values())]
        return [checkpoint for kept in by_trial for checkpoint in kept]

    @property
    def held(self) -> set[str]:
        """The paths that retention may not drop."""
        return {*self.pins, *self.protected, *self.earlier_results}

    @property
    def stored_paths(self) -> set[str]:
        """The paths of all checkpoints whose files must stay in storage."""
        committed = [checkpoint.path for checkpoint in self.committed]
        abandoned = [checkpoint.path for checkpoint in self.abandoned]
        return {*committed, *abandoned, *self.held, *self.damaged}

    @property
    def pending_reopening(self) -> Json | None:
        """The newest reopening, if no attempt or result has followed it."""
        if not self.reopenings or self.result is not None:
            return None
        last = self.reopenings[-1]
        return last if last["after_attempt"] == len(self.attempts) else None

    @property
    def last_rewind(self) -> Json | None:
        """The current stage's newest rewind that abandoned a checkpoint and has not been undone."""
        for reopening in reversed(self.reopenings):
            is_undone = "undone_after_attempt" in reopening
            if reopening["stage"] == self.stage_id and reopening.get("abandoned") and not is_undone:
                return reopening
        return None

    @property
    def undone_attempts(self) -> set[tuple[int, int]]:
        """The stage's id and the number of each attempt that followed a rewind which was then undone."""
        undone = set()
        for reopening in self.reopenings:
            first = reopening["after_attempt"] + 1
            last = reopening.get("undone_after_attempt", 0)
            undone |= {(reopening["stage"], number) for number in range(first, last + 1)}
        return undone

    def rewind_since(self, attempt: int) -> Json | None:
        """The current stage's newest rewind or undo after this attempt, with the checkpoint that is to be `resumed`.

        The metric history tells of it only when workers start again, so its readers ask here.
        """
        kept = self.kept(NO_TRIAL)
        for reopening in reversed(self.reopenings):
            is_rewind = reopening["stage"] == self.stage_id and reopening["rewound_to"] is not None
            if is_rewind and reopening["after_attempt"] >= attempt and kept:
                return {**reopening, "resumed": kept[-1].path}
        return None

    def checkpoint_at(self, path: str | None) -> Checkpoint | None:
        stored = (*self.committed, *self.abandoned)
        return next((checkpoint for checkpoint in stored if checkpoint.path == path), None)

    def at_stage(self, number: int) -> State:
        """A view of the state in which another stage is the current one."""
        return replace(self, stage_number=number)

    def is_live(self, attempt: int) -> bool:
        """Whether this attempt may still write: it is the newest, and has not ended."""
        return not self.closed and len(self.attempts) == attempt and self.attempts[-1].outcome is None

    def kept(self, trial: str | None = None) -> list[Checkpoint]:
        return self.work.kept(trial)

    def apply(self, entry: Entry) -> None:
        match entry:
            case Claim():
                number = len(self.attempts) + 1
                changed = _changes(self.spec.identity(), entry.spec.identity()) if self.spec else {}
                self.run_id = self.run_id or entry.id
                self.spec = entry.spec
                self.gave_up = None
                self._end(entry, Outcome("stopped", f"replaced by attempt {number}"))
                derived = {"number": number, "started": entry.time, "has_secrets": bool(entry.spec.secret_env)}
                self.attempts.append(build(Attempt, vars(entry) | derived | {"changed": changed}))
            case Commit(checkpoint):
                self.work.forget(checkpoint.trial, entry.dropped)
                self.checkpoints.setdefault(checkpoint.trial, []).append(checkpoint)
                if checkpoint.trial == NO_TRIAL:
                    self.work.judge_loss(checkpoint, entry.dropped)
                self.source = checkpoint.source or self.source
                if checkpoint.trial != SWEEP_STATE:
                    self._note_change(entry)
            case Damaged():
                self.work.forget(entry.trial, entry.paths)
                self.damaged += entry.paths
            case Pin() if entry.protected_by:
                self.protected.setdefault(entry.path, []).append(entry.protected_by)
            case Unprotected():
                protectors = self.protected.pop(entry.path, [])
                others = [protector for protector in protectors if protector != entry.protected_by]
                if others:
                    self.protected[entry.path] = others
            case Pin():
                self.pins.append(entry.path)
            case Prune():
                self.pins = [path for path in self.pins if path not in entry.unpinned]
                self.abandoned = [checkpoint for checkpoint in self.abandoned if checkpoint.path not in entry.dropped]
                for work in self._all_work():
                    for name in list(work.checkpoints):
                        work.forget(name, entry.dropped)
            case TrialUpdate(trial):
                self.trials[trial.id] = trial
                if entry.reset:
                    for name in (trial.id, *self.work.trainers_in(trial.id)):
                        self.checkpoints.pop(name, None)
                if trial.status == "finished":
                    self._note_change(entry)
            case StageEntered():
                self._enter_stage(entry)
            case StageFinished() if self.stage:
                self.stage.result = entry.result
                if not self.kept():  # else the last commit was the change
                    self._note_change(entry)
            case Restart():
                self.attempts[-1].restarts.append(entry)
            case GapSeen():
                self.longest_gap = max(self.longest_gap, entry.seconds)
            case NodeLeftOut():
                self.left_out_nodes.append({"attempt": entry.attempt, "time": entry.time, **entry.own_fields()})
            case StragglerFound():
                found = {"attempt": entry.attempt, "time": entry.time, "stage": self.stage_id, **entry.own_fields()}
                self.stragglers.append(found)
                del self.stragglers[:-_NOTES_KEPT]
            case Released():
                self.attempts[-1].releases += 1
            case FinishRequested():
                self.attempts[-1].finish_requested = True
            case StopRequested():
                self.attempts[-1].stop_requested = True
            case Diverged(step=None):
                self.diverged.pop(entry.trial, None)
            case Diverged():
                self.diverged[entry.trial] = {"metric": entry.metric, "step": entry.step}
            case ResumeChecked():
                stage = {"stage": self.stage_id} if self.stage else {}
                self.resumes.append({"attempt": entry.attempt, "trial": entry.trial, **stage, **entry.resume})
                del self.resumes[:-_NOTES_KEPT]
            case Reopened():
                self._reopen(entry)
            case Deleted():
                self.closed = self.deleted = True
                self.result = None
                self.abandoned = []
                self.earlier_results = []
                self.own_work = Work()
                self.stages = []
                self.stage_number = 0
                self.withdrawn = {}
            case Ended():
                self._end(entry, entry.outcome)
            case Finished():
                self.result = entry.result
                self.stage_number = entry.result.get("stage", self.stage_number)
                self._end(entry, Outcome("finished", "the training finished"))
            case Delivered():
                self.delivered = entry
            case GaveUp():
                self.gave_up = entry.message
            case Closed():
                self.closed = True
                self._end(entry, Outcome("stopped", "a new generation began"))
        self.length += 1

    def _all_work(self) -> list[Work]:
        return [self.own_work, *(stage.work for stage in self.stages)]

    def _note_change(self, entry: Entry) -> None:
        if self.attempt:
            self.attempt.advanced_at = entry.time
        if self.stage:
            self.stage.changed_at = self.length + 1

    def _enter_stage(self, entry: StageEntered) -> None:
        derived = {"id": self.length + 1, "entered_at": self.length + 1, "fingerprint": self.attempts[-1].fingerprint}
        stage = build(Stage, entry.own_fields() | derived)
        if entry.number > len(self.stages):
            self.stages.append(stage)
        earlier = self.stages[entry.number - 1]
        if entry.reset:
            self.abandoned += earlier.work.kept()
        else:
            stage = replace(stage, id=earlier.id, changed_at=earlier.changed_at, work=earlier.work)
            for name, change in _changes(earlier.settings, stage.settings).items():
                self.attempts[-1].changed[f"stage {stage.number} {name}"] = change
        self.stages[entry.number - 1] = stage
        self.stage_number = entry.number

    def _reopen(self, entry: Reopened) -> None:
        self.stage_number = entry.stage or self.stage_number
        if self.stage:
            self.stage.result = None
            if entry.abandoned:
                self.stage.changed_at = self.length + 1
        named = ((self.result or {}).get(name) for name in ("checkpoint", "best_checkpoint"))
        self.earlier_results = list(dict.fromkeys([*self.earlier_results, *filter(None, named)]))
        if self.result is not None:
            self.withdrawn = {"time": self.attempts[-1].ended, "best_checkpoint": self.result.get("best_checkpoint")}
        self.result = self.delivered = self.gave_up = None
        self.abandoned += [checkpoint for checkpoint in self.kept(NO_TRIAL) if checkpoint.path in entry.abandoned]
        self.work.forget(NO_TRIAL, entry.abandoned)
        reopening: Json = {
            "time": entry.time,
            "rewound_to": entry.rewound_to,
            "after_attempt": len(self.attempts),
            "stage": self.stage_id,
        }
        if entry.restored:
            self._undo_rewind(entry)
        elif entry.rewound_to is not None:
            reopening |= {"abandoned": entry.abandoned, "diverged": dict(self.diverged)}
            if not any(checkpoint.not_finite for checkpoint in self.kept(NO_TRIAL)[-1:]):
                self.diverged.pop(NO_TRIAL, None)
        self.reopenings.append(reopening)

    def _undo_rewind(self, entry: Reopened) -> None:
        rewind = self.last_rewind
        assert rewind is not None
        rewind["undone_after_attempt"] = len(self.attempts)
        restored = [checkpoint for checkpoint in self.abandoned if checkpoint.path in entry.restored]
        self.abandoned = [checkpoint for checkpoint in self.abandoned if checkpoint.path not in entry.restored]
        self.checkpoints[NO_TRIAL] = [*self.kept(NO_TRIAL), *restored]
        self.work.diverged = dict(rewind["diverged"])
        if self.stage and entry.abandoned:  # later stages were trained on what is now abandoned
            self.stage.changed_at = self.length + 1

    def _end(self, entry: Entry, outcome: Outcome) -> None:
        if self.attempt and self.attempt.outcome is None:
            self.attempt.outcome = outcome
            self.attempt.ended = entry.time


def _changes(old: Json, new: Json) -> dict[str, Json]:
    pairs = {name: plain({"was": old.get(name), "is": new.get(name)}) for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair["was"] != pair["is"]}


def chosen_stage(state: State, number: int | None) -> State:
    """The state at a stage that a user has named. None stands for the current one."""
    if number is None:
        return state
    if not 1 <= number <= len(state.stages):
        raise InputError(f"The run has no stage {number}. It has {len(state.stages)}, which `xtrain show` lists.")
    return state.at_stage(number)
