"""A stage of a Ray program, which is one call of `fit()`."""

from dataclasses import dataclass, field

from ..losses import telling_loss
from ..values import Json
from .entries import SWEEP_STATE, Checkpoint, FitCall, Trial

_HIGHEST_PLAUSIBLE_LOSS = 1e15


def parent_trial(trial: str) -> str | None:
    """The trial that a trainer runs in. Such a trainer's id is the trial's, a dot, and its place among the calls."""
    parent, dot, _ = trial.rpartition(".")
    return parent if dot else None


@dataclass
class Work:
    """What a training or a sweep has stored. In a Ray program, each stage has its own."""

    checkpoints: dict[str, list[Checkpoint]] = field(default_factory=dict)
    """The committed checkpoints that are still kept, by trial, oldest first."""

    trials: dict[str, Trial] = field(default_factory=dict)
    diverged: dict[str, Json] = field(default_factory=dict)
    """The `metric` that is not finite, and since which `step`, by trial."""

    loss_marks: dict[str, list[float]] = field(default_factory=dict)
    """For each loss of a training, its value at the first checkpoint and its lowest at any."""

    blown_up: list[str] = field(default_factory=list)
    """The paths of the checkpoints whose loss was finite, but far above that of earlier ones."""

    def judge_loss(self, checkpoint: Checkpoint, dropped: list[str]) -> None:
        """A loss has blown up if it exceeds its lowest value so far by half of its first value."""
        self.blown_up = [path for path in self.blown_up if path not in dropped]
        loss = telling_loss(checkpoint.metrics)
        if loss is None:
            return
        name, value = loss
        plausible = min(value, _HIGHEST_PLAUSIBLE_LOSS)
        first, lowest = self.loss_marks.get(name, [plausible, plausible])
        self.loss_marks[name] = [first, min(lowest, value)]
        if value > lowest + abs(first) / 2:
            self.blown_up.append(checkpoint.path)

    def is_sound(self, checkpoint: Checkpoint) -> bool:
        """Whether it was saved before the loss blew up."""
        return not checkpoint.not_finite and checkpoint.path not in self.blown_up

    def kept(self, trial: str | None = None) -> list[Checkpoint]:
        """The training's checkpoints that exist: one trial's, oldest first, or all trials'."""
        if trial is not None:
            return list(self.checkpoints.get(trial, []))
        by_trial = list(self.checkpoints.items())
        return [checkpoint for name, kept in by_trial if name != SWEEP_STATE for checkpoint in kept]

    def trainers_in(self, trial: str) -> list[str]:
        """The ids under which the trainers inside a Tune function have committed checkpoints, oldest first."""
        return [name for name in list(self.checkpoints) if parent_trial(name) == trial]

    def kept_by(self, trial: str) -> list[Checkpoint]:
        """A trial's own checkpoints, or if it has none, those of the last trainer that its function ran."""
        own = self.kept(trial)
        trainers = self.trainers_in(trial)
        if own or not trainers:
            return own
        return self.kept(trainers[-1])

    def forget(self, trial: str, paths: list[str]) -> None:
        if paths:
            gone = set(paths)
            self.checkpoints[trial] = [checkpoint for checkpoint in self.kept(trial) if checkpoint.path not in gone]


@dataclass
class Stage(FitCall):
    id: int
    """The number of the entry that began it, or last started it over. Its lines in the metric history have this id."""

    entered_at: int
    """The number of the entry with which it was last entered."""

    fingerprint: str = ""
    """That of the attempt in which it was last entered."""

    changed_at: int = 0
    """The number of the last entry that changed what its `fit()` returns."""

    result: Json | None = None
    work: Work = field(default_factory=Work)
