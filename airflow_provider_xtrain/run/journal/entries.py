"""The journal's entries, and their stored form. docs/format.md describes each.

Released runs hold these `kind`s and field names, so none may be renamed. A new field needs a default.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from ..arguments.spec import Spec
from ..failures.causes import Cause
from ..failures.outcome import Outcome
from ..losses import training_loss_not_finite
from ..values import Json, build

FORMAT = 3
"""Entries are written in this format, or in that of a live attempt, whose job may run on after an upgrade."""

IN_PROCESS = "local"
"""The `cluster` of an attempt that ran without one."""

KUBERAY = "kuberay://"
"""The `cluster` of an attempt that is a RayJob is this prefix and a namespace."""

BY_USER = "user"
"""Who protects a checkpoint through `protect_checkpoint` or `xtrain protect`."""

NO_TRIAL = ""
"""The trial id of a run that is not a sweep."""


SWEEP_STATE = "tune-state"
"""The trial id under which a sweep commits Tune's own state."""


TrialStatus = Literal["running", "finished", "errored"]

Manifest = dict[str, Json]
"""Each file's `size`, `sha256` and, if it is large, `blocks`, by its path inside the checkpoint."""


LISTING_FILE = ".xtrain-folder.json"
"""In a script's checkpoint, the file that lists its working folder."""


def size_of(files: Manifest) -> int:
    return sum(int(about["size"]) for about in files.values())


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
    """In population-based training, a digest of the other trial's checkpoint and the parameters that it came from."""

    folders: list[str] = field(default_factory=list)
    """Its empty folders, which have no file to imply them."""

    not_finite: str = ""
    """The name of a loss that was NaN or infinite when it was saved. That need not be among its own metrics."""

    source: str = ""
    """The URI of `resume_from_checkpoint`, if the workers that saved it had loaded that."""

    def __post_init__(self) -> None:
        # Entries of format 1 lack the field.
        object.__setattr__(self, "not_finite", self.not_finite or training_loss_not_finite(self.metrics))

    @property
    def size(self) -> int:
        """The bytes that a download fetches."""
        return int(self._listing_summary.get("download_size") or size_of(self.files))

    @property
    def framework_best(self) -> list[str]:
        """The paths of the checkpoints that Transformers or Lightning called best when this one was saved."""
        return list(self._listing_summary.get("best", []))

    @property
    def _listing_summary(self) -> Json:
        return self.files.get(LISTING_FILE, {})


@dataclass(frozen=True)
class Trial:
    id: str
    status: TrialStatus
    params: Json
    """The values drawn from the search space."""

    metrics: Json = field(default_factory=dict)
    iterations: int = 0
    error: str | None = None
    stopped: bool = False
    """Tune ended it, by its scheduler or a limit, before its function returned."""


_KINDS: dict[str, type["Entry"]] = {}


@dataclass(kw_only=True)
class Entry:
    """What every entry has. The journal fills these in. A kind from a later release is read as a bare `Entry`."""

    kind: ClassVar[str] = ""
    format: int = FORMAT
    id: str = ""
    time: float = 0.0
    attempt: int | None = None

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        _KINDS[kind] = cls

    def own_fields(self) -> Json:
        """The fields that are particular to this kind."""
        return {name: value for name, value in vars(self).items() if name not in ("format", "id", "time", "attempt")}


@dataclass(kw_only=True)
class Submission:
    """What a try records of the job that it submits. `Claim` stores it, and the state's `Attempt` has it."""

    job_id: str
    cluster: str
    code: str
    fingerprint: str
    """A digest of all that the job was given: spec, code and environment."""

    try_number: int
    named_cluster: bool = False
    """True for a cluster that a connection or an address named, and False for the embedded Ray."""

    label: str = ""
    """What to call the function, if `entrypoint` does not say."""

    hidden_stdlib_modules: list[str] = field(default_factory=list)
    """The files of `code_dir` that hide a module of Python's standard library."""

    task_path: str = ""
    """The task instance's folder inside that of its DAG run, such as "train/3". Empty outside Airflow."""

    dag_run_id: str = ""
    run_date: float | None = None
    """The DAG run's logical date, or else its `run_after`, in Unix seconds."""

    mapped: dict[str, str] = field(default_factory=dict)
    """A digest of each value that the task instance was mapped over, by its name."""

    item_name: str = ""
    """A digest of the task instance's rendered `map_index_template`."""

    left_out: list[Json] = field(default_factory=list)
    """The rules that left something out of the shipped `code_dir`."""

    on_change: str = "fail"
    """The job applies this and `may_change` to each stage of a Ray program."""

    may_change: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Claim(Entry, Submission, kind="claim"):
    """Begins the next attempt, which fences the job of the one before."""

    spec: Spec


@dataclass
class Commit(Entry, kind="checkpoint"):
    """The checkpoint exists from here on, and those at the paths in `dropped` no longer do."""

    checkpoint: Checkpoint
    dropped: list[str]


@dataclass
class Damaged(Entry, kind="damaged"):
    """These checkpoints failed verification, and are never loaded again."""

    trial: str
    paths: list[str]


@dataclass
class Pin(Entry, kind="pin"):
    """Retention keeps this checkpoint, because a sensor handed it out or because it is protected."""

    path: str
    protected_by: str = ""
    """`BY_USER`, or the URI of a run that starts from it."""


@dataclass
class Unprotected(Entry, kind="unprotected"):
    path: str
    protected_by: str


@dataclass
class Prune(Entry, kind="prune"):
    unpinned: list[str]
    dropped: list[str]


@dataclass
class TrialUpdate(Entry, kind="trial"):
    """Replaces what is known of a trial. With `reset`, the trial's checkpoints are forgotten."""

    trial: Trial
    reset: bool = False


@dataclass
class FitCall:
    """A Ray program's call of `fit()`. `StageEntered` stores it, and the state's `Stage` has it."""

    number: int
    name: str
    """The class of the trainer, or "Tuner"."""

    location: str
    """The program's own `storage_path` and run name, as one path."""

    settings: Json
    """The values that `on_change` guards."""

    code: str
    """A digest of the pickled training function, with all that it refers to. Empty if it cannot tell."""

    overrides: Json
    """The fields of the spec that the program's own configuration replaces."""


@dataclass
class StageEntered(Entry, FitCall, kind="stage"):
    """A Ray program has called `fit()`. Later checkpoints, trials and metrics belong to this stage."""

    reset: bool = False
    """The stage starts over, and its earlier checkpoints are abandoned."""


@dataclass
class StageFinished(Entry, kind="stage_result"):
    """The current stage has finished, so its `fit()` will return at once from now on."""

    result: Json


@dataclass
class Restart(Entry, kind="restart"):
    """Workers are started again inside the attempt, which spends one of `max_failures`."""

    trial: str
    cause: Cause
    message: str
    progress: int = 0
    """The step of the newest checkpoint. For a fault of a whole sweep, the sum over its trials."""

    rank: int | None = None
    step: int | None = None
    """The last step that was reported before the failure."""

    node: Json | None = None
    """The failed rank's node, in the form of `Outcome.node`."""

    stage: int = 0
    """The id of a Ray program's stage."""


@dataclass
class NodeLeftOut(Entry, kind="node_left_out"):
    """The run's workers avoid this node from now on, while the cluster can place them elsewhere."""

    node: Json
    """The node, in the form of `Outcome.node`."""

    reason: str


@dataclass
class GapSeen(Entry, kind="gap"):
    """Workers showed no sign of progress or work for this long, and then went on."""

    seconds: float


@dataclass
class StragglerFound(Entry, kind="straggler"):
    """The other ranks wait for this one in most steps."""

    trial: str
    rank: int
    node: Json
    step: int | None
    share: float
    """The part of the training time in which the others wait for it."""

    seconds: float
    """How long they have waited, over the minutes in which it was measured."""


@dataclass
class Ended(Entry, kind="outcome"):
    """The attempt ended without finishing the training."""

    outcome: Outcome


@dataclass
class Finished(Entry, kind="result"):
    """The attempt finished the training."""

    result: Json


@dataclass
class FinishRequested(Entry, kind="finish_requested"):
    """The live attempt should end the training early, as a success."""


@dataclass
class StopRequested(Entry, kind="stop_requested"):
    """The live attempt should commit what it is saving, and end. It reaches a job whose dashboard cannot be reached."""


@dataclass
class Diverged(Entry, kind="diverged"):
    """`metric` has been NaN or infinite since `step`. A step of None says that it is finite again."""

    trial: str
    metric: str
    step: int | None


@dataclass
class ResumeChecked(Entry, kind="resume_checked"):
    """How the steps after a resume compare with those that were lost."""

    trial: str
    resume: Json


@dataclass
class Reopened(Entry, kind="reopened"):
    """The run has no result any more, and the next try resumes it."""

    rewound_to: int | None = None
    abandoned: list[str] = field(default_factory=list)
    """The checkpoints after that step. Nothing resumes from them, and they stay until they are pruned."""

    stage: int | None = None
    """The stage of a Ray program that goes on, if it is not the current one."""

    restored: list[str] = field(default_factory=list)
    """If this entry undoes the last rewind, the checkpoints that the rewind had abandoned."""


@dataclass
class Deleted(Entry, kind="deleted"):
    """The generation is closed, and its files are about to be deleted."""


@dataclass
class Released(Entry, kind="released"):
    """A lease was released. A job that has run for hours reads its leases rarely, and this makes it read them now."""


@dataclass
class Delivered(Entry, kind="delivered"):
    """A try returned the result. With this, a later try can tell whether it is a retry or follows a clear."""

    try_number: int
    clears: int
    dag_run: str = ""


@dataclass
class GaveUp(Entry, kind="gave_up"):
    """The task failed with no retry left, so sensors stop waiting."""

    message: str


@dataclass
class Closed(Entry, kind="closed"):
    """This generation of the run is over, and the next one takes its place."""


def to_json(entry: Entry) -> Json:
    """The stored form, which is flat."""
    fields = entry.own_fields()
    match entry:
        case Commit():
            fields = {**vars(fields.pop("checkpoint")), **fields}
        case Ended():
            fields = vars(entry.outcome)
        case TrialUpdate():
            fields = {**vars(entry.trial), **fields, "trial": entry.trial.id}
            del fields["id"]
    attempt = {} if entry.attempt is None else {"attempt": entry.attempt}
    return {"format": entry.format, "id": entry.id, "time": entry.time, "kind": entry.kind, **attempt, **fields}


def from_json(fields: Json) -> Entry:
    """Keys and kinds that this release does not know are ignored."""
    kind = _KINDS.get(fields["kind"], Entry)
    nested: Json = {}
    if kind is Claim:
        nested["spec"] = Spec.from_json(fields["spec"])
    elif kind is Commit:
        nested["checkpoint"] = build(Checkpoint, fields)
    elif kind is Ended:
        nested["outcome"] = build(Outcome, fields)
    elif kind is TrialUpdate:
        nested["trial"] = build(Trial, {**fields, "id": fields["trial"]})
    return build(kind, fields | nested)
