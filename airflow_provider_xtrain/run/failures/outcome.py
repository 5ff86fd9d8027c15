"""Why an attempt, or a group of workers inside one, ended."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DamagedCheckpointError, FencedError, FileChangedError, InputError
from ..masking import mask
from ..values import as_text
from .causes import Cause, Remedy, Verdict, classify, message_for_users

NO_STORAGE_EXIT_CODE = 78
"""The exit code of a driver that cannot reach the journal, and so cannot record an outcome."""
NO_CREDENTIALS_EXIT_CODE = 77
"""The exit code of a driver that cannot reach the journal because its credentials are missing or have expired."""

_MAX_MESSAGE_LENGTH = 4_000
_MAX_DETAIL_LENGTH = 30_000
_SHIPPED_TO = re.compile(r'(?<=File ")[^"]*/(runtime_resources/\w+_files/[^/"]+|xtrain-\d+-scripts/[^/"]+/work)/')
"""The folder in which shipped code runs. It is cut from tracebacks, so that paths start at `code_dir`."""


@dataclass(frozen=True)
class Outcome:
    cause: Cause
    message: str
    detail: str = ""
    """A traceback, the ranks' stacks, or the end of the job's output."""

    rank: int | None = None
    step: int | None = None
    """The last step that was reported before the end."""

    permanent: bool = False
    """No retry can fix it."""

    watcher: int | None = None
    """The number of the lease that was released or ran out, if the job stopped itself for that."""

    node: dict[str, str] | None = None
    """Where `rank` ran: Ray's `id` of the node, its `host` name, and with KubeRay its `kubernetes_node`."""

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> Outcome:
        """Describes an exception as data, so that no other process has to unpickle it."""
        if isinstance(error, KnownFailureError):
            return error.outcome
        frames = error.__traceback__
        while frames and frames.tb_next and _is_not_users(frames.tb_frame.f_globals):
            frames = frames.tb_next
        explains_itself = isinstance(error, (InputError, FencedError, DamagedCheckpointError, FileChangedError))
        if explains_itself and not error.__cause__:
            message = str(error)
            detail = ""
        else:
            message = message_for_users(error)
            detail = "".join(traceback.format_exception(type(error), error, frames))
        verdict = classify(error)
        return cls(
            verdict.cause,
            shorten(message, _MAX_MESSAGE_LENGTH),
            shorten(without_shipped_folder(detail)),
            rank,
            permanent=verdict.permanent,
        )

    @property
    def remedy(self) -> Remedy:
        return Verdict(self.cause, self.permanent).remedy

    def summary(self) -> str:
        rank = "" if self.rank is None else f" on rank {self.rank}"
        if rank and self.node:
            rank += f" ({self.node['host']})"
        step = "" if self.step is None else f" after step {self.step}"
        return f"{self.cause.replace('_', ' ')}{rank}{step}: {self.message.strip()}"

    def headline(self) -> str:
        return first_line(self.summary()).rstrip(".:")


class KnownFailureError(Exception):
    """A failure whose `Outcome` is already known, such as one in another process."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


STOPPED_THROUGH_RAY = Outcome("stopped", "its job was stopped through Ray")


def first_line(message: str) -> str:
    """Returns a message's first line. One that ends with a colon is joined to the next, which says what went wrong."""
    return message.strip().replace(":\n", ": ", 1).partition("\n")[0][:300]


def without_shipped_folder(traceback_text: str) -> str:
    return _SHIPPED_TO.sub("", traceback_text)


def shorten(text: str, most: int = _MAX_DETAIL_LENGTH) -> str:
    """Cut the middle out of a long text, and drop secrets and the characters that databases refuse."""
    text = as_text(mask(text))
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[…]\n{text[-most // 2 :]}"


def _is_not_users(names: Mapping[str, Any]) -> bool:
    module: str = getattr(names.get("__spec__"), "name", None) or names.get("__name__", "")
    return module.startswith(("airflow_provider_xtrain.runtime", "importlib", "runpy", "contextlib", "ray."))
