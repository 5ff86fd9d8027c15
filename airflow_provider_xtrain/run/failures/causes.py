"""Classifies a failure: what caused it, and whether a restart, a retry or only a person can help.

It goes by class names and messages, so it imports none of the libraries whose errors it knows.
"""

import os
import re
import sys
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, StorageError

Cause = Literal[
    "finished",
    "user_error",
    "bad_input",
    "diverged",
    "out_of_memory",
    "crashed",
    "node_lost",
    "preempted",
    "collective",
    "gpu_fault",
    "stall",
    "credentials",
    "storage",
    "unschedulable",
    "lost",
    "stopped",
]
Remedy = Literal["restart", "retry", "person"]
"""`restart`: new workers in the same job. `retry`: a new try of the task. `person`: something must change first."""

_RESTARTABLE: tuple[Cause, ...] = ("crashed", "node_lost", "preempted", "collective", "gpu_fault", "stall", "storage")


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    permanent: bool = False

    @property
    def remedy(self) -> Remedy:
        if self.permanent:
            return "person"
        return "restart" if self.cause in _RESTARTABLE else "retry"


_BAD_INPUT = Verdict("bad_input", permanent=True)
_OURS = "airflow_provider_xtrain"  # a user's class may have the same name as one of this package
_CUDA = "RuntimeError"  # the base class of all of torch's errors
_ACTOR = "RayActorError|WorkerCrashedError|NodeDiedError|WorkerGroupStartupFailedError"
_NO_INDEX = r"Retrying \(|Could not fetch URL|Failed to fetch|ConnectionError|timed out"
_NO_GPU_FOUND = "No CUDA GPUs are available|no CUDA-capable device|CUDA driver initialization failed|no GPUs found"
CSV_TYPE_CHANGE = r"In CSV column #(\d+): (.*CSV conversion error.*)"
"""pyarrow's message for a value that does not fit the type which the first rows gave its column."""

_RULES: list[tuple[str, str, Verdict]] = [
    # An exception's class or one of its bases, a pattern for its message, and the verdict. The first match wins.
    (f"{_OURS}.DivergedError", "", Verdict("diverged", permanent=True)),
    (f"{_OURS}.InputError", "", _BAD_INPUT),
    (f"{_OURS}.DamagedCheckpointError", "", Verdict("storage", permanent=True)),
    (f"{_OURS}.CredentialsError", "", Verdict("credentials")),
    (f"{_OURS}.StorageError", "", Verdict("storage")),
    (f"{_OURS}.FencedError", "", Verdict("stopped")),
    # Ray
    (_ACTOR, r"\[preempted\]", Verdict("preempted")),
    (_ACTOR, "running low on memory|memory pressure", Verdict("out_of_memory")),
    (_ACTOR, "node (has died|died|was terminated)|node is dead", Verdict("node_lost")),
    (_ACTOR, "", Verdict("crashed")),
    ("str|RuntimeEnvSetupError", _NO_INDEX, Verdict("bad_input")),
    ("str|RuntimeEnvSetupError", "No matching distribution found|not found in the package registry", _BAD_INPUT),
    ("str|RuntimeEnvSetupError", "", Verdict("bad_input")),
    # torch. NCCL repeats CUDA's errors in its own, so CUDA's come first.
    ("MemoryError|OutOfMemoryError", "", Verdict("out_of_memory")),
    (_CUDA, "(?i)cuda.{0,40}out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory", Verdict("out_of_memory")),
    # torch ends every CUDA error with advice on "device-side assertions".
    (_CUDA, "device-side assert triggered|illegal memory access|ncclInvalid(Usage|Argument)", Verdict("user_error")),
    (_CUDA, "uncorrectable (ECC|NVLink)|unspecified launch failure|launch timed out", Verdict("gpu_fault")),
    (_CUDA, "Invalid access of peer GPU memory|busy or unavailable|system not yet initialized", Verdict("gpu_fault")),
    (_CUDA, "(?i)cuda.{0,200}unknown error", Verdict("gpu_fault")),
    (f"{_CUDA}|ValueError", _NO_GPU_FOUND, Verdict("gpu_fault")),
    ("DistBackendError|DistNetworkError|DistStoreError", "", Verdict("collective")),
    (_CUDA, "NCCL (error|communicator was aborted)|gloo/transport|Gloo connectFullMesh", Verdict("collective")),
    # botocore. A ClientError's message is preceded by its code and its HTTP status. A denied request has no rule, as it
    # may be the user's own. The S3 store raises InputError for its denied requests.
    ("NoCredentialsError|CredentialRetrievalError|TokenRetrievalError", "", Verdict("credentials")),
    ("ClientError", r"^\[(ExpiredToken\w*|TokenRefreshRequired|InvalidToken) ", Verdict("credentials")),
    ("ClientError", r"^\[\S*(Throttl|TooManyRequests|LimitExceeded|IDPCommunicationError)", Verdict("storage")),
    ("ClientError", r"^\[(ConditionalRequestConflict|OperationAborted|RequestTimeout|SlowDown) ", Verdict("storage")),
    ("ClientError", r"^\[\S* (408|429|500|502|503|504)\]", Verdict("storage")),
    ("BotoCoreError", "CERTIFICATE_VERIFY_FAILED", Verdict("user_error")),
    ("botocore.ConnectionError|HTTPClientError|IncompleteReadError", "", Verdict("storage")),
    # pyarrow, as Ray Data passes it on
    ("Exception", f"(?s)ReadCSV.*{CSV_TYPE_CHANGE}", _BAD_INPUT),
]


def classify(failure: BaseException | str) -> Verdict:
    """`failure` is an exception, or Ray's message for a `runtime_env` that it could not set up.

    An exception that no rule knows takes the verdict of its `__cause__`. With none, it is the user's.
    """
    for _ in range(10):
        classes = _class_names(failure)
        message = _message(failure)
        if re.search(_NO_GPU_FOUND, message) and _was_given_no_gpu():
            break
        for names, pattern, verdict in _RULES:
            if classes.intersection(names.split("|")) and re.search(pattern, message):
                return verdict
        cause = None if isinstance(failure, str) else _cause_of(failure)
        if cause is None:
            break
        failure = cause
    return Verdict("user_error")


def message_for_users(error: BaseException) -> str:
    """The error's message, or a clearer one where a library's does not name the fix."""
    if isinstance(error, (InputError, StorageError)):
        return str(error)
    found = re.search(CSV_TYPE_CHANGE, str(error))
    if found and classify(error).permanent:
        return (
            f"Column {int(found[1]) + 1} of a CSV dataset changes its type after the first rows. {found[2]}. Fix "
            "the value, or give the dataset an option such as 'column_types': {'amount': 'float64'}."
        )
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _was_given_no_gpu() -> bool:
    """Whether this process may use no GPU. If it then finds none, the machine is not at fault."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return visible in ("", "-1")
    ray = sys.modules.get("ray")  # it sets that variable in each process to which it gives a GPU
    return ray is not None and bool(ray.is_initialized())


def _cause_of(error: BaseException) -> BaseException | None:
    if "torch.CheckpointException" in _class_names(error):  # it holds what ranks raised inside dcp.load or dcp.save
        return next((raised for raised, _ in getattr(error, "failures", {}).values()), None)
    return error.__cause__


def _class_names(failure: object) -> set[str]:
    """The names of the failure's class and its bases, each with and without its top-level package."""
    names = set()
    for kind in type(failure).__mro__:
        package = kind.__module__.partition(".")[0]
        names |= {kind.__name__, f"{package}.{kind.__name__}"}
    return names


def _message(failure: object) -> str:
    prefix = "[preempted] " if getattr(failure, "preempted", False) is True else ""
    if "botocore.ClientError" in _class_names(failure):
        response = getattr(failure, "response", {})
        code = response.get("Error", {}).get("Code")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        prefix = f"[{code} {status}] "
    return prefix + str(failure)[:100_000]
