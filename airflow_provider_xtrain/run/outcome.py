"""Why an attempt, or a group of workers inside one, ended."""

from __future__ import annotations

import re
import traceback
from dataclasses import dataclass
from typing import Literal

from .errors import DamagedCheckpointError, FencedError, InputError, StorageError

Cause = Literal[
    "finished",
    "user_error",
    "bad_input",
    "out_of_memory",
    "crashed",
    "node_lost",
    "preempted",
    "stall",
    "storage",
    "unschedulable",
    "lost",
    "stopped",
]

DEFAULT_RESTARTS = 3
NO_STORAGE_EXIT_CODE = 78
"""The exit code of a driver that cannot reach the journal, and so cannot record an outcome."""

_INFRASTRUCTURE: tuple[Cause, ...] = ("crashed", "node_lost", "preempted", "stall", "storage")
_MAX_MESSAGE_LENGTH = 4_000
_MAX_DETAIL_LENGTH = 30_000
_SHIPPED_TO = re.compile(r'(?<=File ")[^"]*/runtime_resources/\w+_files/[^/"]+/')
"""The folder into which Ray unpacks code. It is cut from tracebacks, so that paths start at `code_dir`."""


@dataclass(frozen=True)
class Outcome:
    cause: Cause
    message: str
    detail: str = ""
    """A traceback, the ranks' stacks, or the end of the job's output."""

    rank: int | None = None
    step: int | None = None
    """The last step reported before it."""

    permanent: bool = False
    """No retry can fix it."""

    watcher: int | None = None
    """For a job that stopped itself: the number of the lease that was released or ran out."""

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> Outcome:
        """An exception as data, so that no other process has to unpickle it."""
        frames = error.__traceback__
        while frames and frames.tb_next and _is_not_users(frames.tb_frame.f_globals.get("__name__", "")):
            frames = frames.tb_next
        if isinstance(error, (InputError, FencedError, DamagedCheckpointError)) and not error.__cause__:
            message, detail = str(error), ""
        else:
            ours = isinstance(error, (InputError, StorageError))
            message = str(error) if ours else f"{type(error).__name__}: {error}".removesuffix(": ")
            detail = "".join(traceback.format_exception(type(error), error, frames))
        return cls(
            _cause_of(error),
            shorten(message, _MAX_MESSAGE_LENGTH),
            shorten(_SHIPPED_TO.sub("", detail)),
            rank,
            permanent=isinstance(error, (InputError, DamagedCheckpointError)),
        )

    def summary(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        step = "" if self.step is None else f" after step {self.step}"
        return f"{self.cause.replace('_', ' ')}{rank}{step}: {self.message.strip()}"

    def headline(self) -> str:
        return self.summary().splitlines()[0][:300].rstrip(".:")

    def allows_restart(self, max_failures: int | None, restarts: int) -> bool:
        """Whether to start workers again inside the job. By default only faults of the infrastructure are."""
        if self.permanent or self.cause in ("finished", "stopped", "unschedulable"):
            return False
        if max_failures is None:
            return self.cause in _INFRASTRUCTURE and restarts < DEFAULT_RESTARTS
        return max_failures < 0 or restarts < max_failures


STOPPED_THROUGH_RAY = Outcome("stopped", "its job was stopped through Ray")


def shorten(text: str, most: int = _MAX_DETAIL_LENGTH) -> str:
    """Cut the middle out of a long text, and drop the characters that databases refuse."""
    text = text.encode(errors="replace").decode().replace("\0", "")
    return text if len(text) <= most else f"{text[: most // 2]}\n[…]\n{text[-most // 2 :]}"


def _is_not_users(module: str) -> bool:
    return module.startswith(("airflow_provider_xtrain.runtime", "importlib", "contextlib", "ray."))


def _cause_of(error: BaseException) -> Cause:
    if isinstance(error, InputError):
        return "bad_input"
    if isinstance(error, StorageError):
        return "storage"
    if isinstance(error, FencedError):
        return "stopped"
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out_of_memory"
    return "user_error"
