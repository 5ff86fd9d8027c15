"""The values that other processes exchange with the coordinator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...checkpoint.ref import CheckpointRef
from ...run.history.rows import Row
from ...run.history.time_spent import TimeSpent
from ...run.journal.entries import Checkpoint
from ...run.values import Json, digest
from .rank_files import FileNames


@dataclass(frozen=True)
class RankInfo:
    """Identifies the calling worker."""

    trial: str
    group_id: str
    """The id is the same for all ranks that started together, and new after each restart."""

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
    """The part of each sampled step in which the rank waited for other ranks."""

    learning_rate: float | None = None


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
    """This is False while the workers are starting."""


@dataclass(frozen=True)
class StartingPoint:
    """A checkpoint to start from, unless a rank finds it damaged."""

    ref: CheckpointRef
    checkpoint: Checkpoint | None = None
    """The journal's record of it. A warm start from outside the run has none."""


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

    is_on_disk: bool = False
    """Whether its files are in a folder, where they may differ from other ranks' files of the same names."""

    older_metrics: Sequence[str] = ()
    """The metrics that a `Loop` logged at earlier steps. They count for Tune and the result, not for the checkpoint."""

    @property
    def current_metrics(self) -> Json:
        return {name: value for name, value in self.metrics.items() if name not in self.older_metrics}


@dataclass(frozen=True)
class Report:
    """One call of `report()`, by all ranks."""

    row: Row
    metrics_by_rank: list[Json]


Relayed = Report | bytes | None
"""What the process that calls `trainer.fit()` gets: a report, the workers' pickled exceptions, or None at the end."""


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
    files: FileNames
    """The files that this rank uploads, to the folder `row.checkpoint`."""

    has_stored_files: bool
    """Whether any rank's report `is_stored`."""

    to_compare: list[str] | None = None
    """The files that this rank and another both have on disk. If it is not None, every rank calls `compare_files`."""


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
    """How long each trial's workers have been silent."""

    step: int | None
    is_training: bool = True
    """Whether any workers have started."""

    time_spent: TimeSpent = field(default_factory=TimeSpent)
    controllers: dict[str, TrainController] = field(default_factory=dict)
    """Each trial's controller."""

    train_time: float | None = None
    """Seconds of training in all attempts, without lost work. None while ending early would leave no checkpoint."""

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
    """The trial and the checkpoint's path from which population-based training has this trial continue."""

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
