"""The values that other processes exchange with the coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...checkpoint.ref import CheckpointRef
from ...run.entries import Checkpoint
from ...run.history import Row
from ...run.time_spent import TimeSpent
from ...run.values import Json, digest


@dataclass(frozen=True)
class RankInfo:
    """Identifies the calling worker."""

    trial: str
    group_id: str
    """The same for all ranks that started together, and new after each restart."""

    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class WorkerLocation:
    """Where a rank runs, so that its stacks can be read and its process killed."""

    node: str
    pid: int
    stacks_file: str
    cold_start: str | None = None
    """Why its process could not be forked."""

    gpus: float = 0


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint to start from, unless a rank finds it damaged."""

    ref: CheckpointRef
    checkpoint: Checkpoint | None = None
    """None for a warm start from outside the run."""


@dataclass(frozen=True)
class RankReport:
    """One rank's call of `report()`."""

    metrics: Json
    files: Sequence[str]
    """Its checkpoint's file names."""

    asked_for_checkpoint: bool
    """Whether the function has called `get_checkpoint()`."""

    empty_folders: Sequence[str] = ()
    is_stored: bool = False
    """Whether its checkpoint is one that the user's code puts in storage. Its files are then named later."""

    older_metrics: Sequence[str] = ()
    """Those that a `Loop` logged at earlier steps. They count for Tune and the result, and not for the checkpoint."""


@dataclass(frozen=True)
class Report:
    """One call of `report()`, by all ranks."""

    row: Row
    metrics_by_rank: list[Json]
    checkpoint_metrics: Json
    empty_folders: list[str]
    uploaded_names: set[str]
    """The files that the ranks upload from their nodes."""

    trained: float
    """Seconds of training that led to it, since the workers started."""

    not_finite: str = ""
    """A loss whose last value was NaN or infinite."""


Relayed = Report | bytes | None
"""For the process that calls `trainer.fit()`: a report, the workers' pickled exceptions, or None once it returns."""


@dataclass(frozen=True)
class TrainController:
    """Ray Train's controller actor, whose resources must be released if it is killed."""

    actor_id: str
    run_id: str


@dataclass(frozen=True)
class Assignment:
    """The answer to one rank's report. Its size does not depend on the number of ranks."""

    call: int
    row: Row
    files: list[str]
    """Those that this rank uploads, to the folder `row.checkpoint`."""

    has_files: bool
    """Whether any rank uploads some."""

    has_stored_files: bool
    """Whether any rank's report `is_stored`."""

    shared_names: list[str] | None = None
    """The names that this rank and another have both saved. None if no two ranks have saved one name."""

    own_versions: list[str] = field(default_factory=list)
    """The files of this rank that differ from a lower rank's of the same name. The worker fills this in."""


@dataclass(frozen=True)
class Transfer:
    """How far one rank is with its part of a long transfer."""

    label: str
    done: int
    total: int
    seconds: float
    saves: bool
    """Whether it leads to a commit, so that a stop waits for it."""

    is_over: bool


@dataclass(frozen=True)
class JobProgress:
    """What the watchdog needs to know."""

    log_lines: list[str]
    waiting: float | None
    """Seconds since any worker held resources. None while the job asks for none."""

    demand: tuple[int, dict[str, float]]
    """How many processes it asks for, and what each needs."""

    silences: dict[str, tuple[float, list[WorkerLocation]]]
    """For each running trial, the seconds since it made progress, and where its ranks are."""

    step: int | None
    is_training: bool = True
    """Whether any workers have started."""

    time_spent: TimeSpent = field(default_factory=TimeSpent)
    controllers: dict[str, TrainController] = field(default_factory=dict)
    """By trial."""

    train_time: float | None = None
    """Over all attempts, without lost work. None while ending early would leave no checkpoint."""


@dataclass(frozen=True)
class TrialStart:
    """What Tune knows of a trial when it starts it."""

    params: Json
    seen: int
    """The last iteration whose result reached the searcher and the scheduler."""

    copies: tuple[str, str] | None = None
    """In population-based training, the trial and the checkpoint's path that this trial must continue from."""

    @property
    def origin(self) -> str:
        return digest([self.copies, self.params])[:16]


@dataclass(frozen=True)
class Backlog:
    """The stored reports that a restored trial replays to Tune before it trains on."""

    rows: list[Row]
    seen: int
    """Tune has the rows up to this iteration. They only supply metrics that later rows leave out."""

    finished: bool
