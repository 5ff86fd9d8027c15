"""The values that other processes exchange with the coordinator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...checkpoint.ref import CheckpointRef
from ...run.history.rows import Row
from ...run.history.time_spent import TimeSpent
from ...run.journal.entries import Checkpoint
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
    gpu_ids: Sequence[str] = ()
    host: str = ""
    kubernetes_node: str = ""

    @property
    def described_node(self) -> dict[str, str]:
        """The node as the journal names it."""
        described = {"id": self.node, "host": self.host or self.node[:8]}
        if self.kubernetes_node:
            described["kubernetes_node"] = self.kubernetes_node
        return described


@dataclass(frozen=True)
class RankStatus:
    """What a rank has done since its last status."""

    steps: int
    """Its optimizer steps since its process started."""

    has_stepped: bool
    is_working: bool
    """Whether it computes or moves data without stepping, as in an evaluation, a compile or a download."""

    is_waiting: bool
    """Whether it waits for other ranks right now."""

    waiting_shares: list[float]
    """For each step that was sampled, the part of it in which the rank waited for other ranks."""

    learning_rate: float | None = None


@dataclass(frozen=True)
class RankStack:
    text: str
    """Empty if the rank did not answer."""

    is_busy: bool = False


@dataclass(frozen=True)
class RanksView:
    """What is known of a group's ranks, for finding the one that hangs."""

    group_id: str
    locations: list[WorkerLocation]
    waiting: set[int]
    sending_status: set[int]
    returned: set[int]
    silence: float


@dataclass(frozen=True)
class Silence:
    without_progress: float
    without_work: float
    """Seconds without progress, and without any rank being seen at work."""

    has_joined: bool = True
    """False while the workers are starting."""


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

    silences: dict[str, Silence]
    """By trial."""

    step: int | None
    is_training: bool = True
    """Whether any workers have started."""

    time_spent: TimeSpent = field(default_factory=TimeSpent)
    controllers: dict[str, TrainController] = field(default_factory=dict)
    """By trial."""

    train_time: float | None = None
    """Over all attempts, without lost work. None while ending early would leave no checkpoint."""

    learned_limit: float = math.inf
    """The seconds without progress or work that are a hang, if `stall_timeout` is "auto"."""

    trials_with_gpus: Sequence[str] = ()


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
