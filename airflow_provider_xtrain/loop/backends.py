"""Where checkpoints and metrics go: to the run, to a folder, or nowhere."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ..checkpoint.reader import CheckpointReader, FolderReader
from ..checkpoint.transfer import OnBytes, ignore_progress
from ..checkpoint.writer import LazyFiles, make_files, upload
from ..run.errors import InputError
from ..run.store import Access
from ..runtime.worker.session import WorkerSession
from .ranks import Ranks

Metrics = Mapping[str, Any]


class CheckpointBackend:
    """Stores nothing. It is used in a plain process without a `folder`."""

    start: CheckpointReader | None = None
    is_warm = False
    compares_checkpoints = False
    """Whether retention or a sweep ranks checkpoints by their metrics."""

    def loaded(self) -> None:
        """Record that all ranks have loaded `start`."""

    def save_requests(self) -> int:
        """How often the job has asked for a save, because it is stopping or a node is being drained."""
        return 0

    def note_step(self, seconds: float) -> None:
        """Record the time that has passed since the last moment at which a save was possible."""

    def is_uploading(self) -> bool:
        return False

    def keep_alive(self) -> AbstractContextManager[OnBytes]:
        """Yields a function that long work between two steps calls, so that it is not taken for a stall."""
        return nullcontext(ignore_progress)

    def log(self, step: int, metrics: Metrics) -> None:
        """Add a line to the history."""

    def report(self, metrics: Metrics) -> None:
        """Report metrics without a checkpoint."""

    def save(self, metrics: Metrics, snapshot: Callable[[], LazyFiles], older: Sequence[str]) -> None:
        """Store the files that `snapshot` gives. It reuses its buffers, so call it only after the last upload.

        `older` names the metrics that are from earlier steps.
        """

    def wait(self) -> None:
        """Wait until all that was saved is stored."""


class RunBackend(CheckpointBackend):
    """Sends checkpoints and metrics to the run. It is used under an operator."""

    def __init__(self, session: WorkerSession, at_return: Callable[[], None]) -> None:
        # A generator cannot tell a `break` from an exception, so the last save waits for the function's return.
        session.attach_loop(at_return)
        self._session = session
        session.stopwatch.count_the_rest_as("starting")
        self.start = session.start_reader()
        self.is_warm = session.is_warm
        self.compares_checkpoints = bool(session.rank_info.trial or session.context.spec.metric)

    def loaded(self) -> None:
        self._session.stopwatch.count_the_rest_as("loading")

    def save_requests(self) -> int:
        return self._session.poller.save_requests

    def note_step(self, seconds: float) -> None:
        self._session.poller.longest_step = max(self._session.poller.longest_step, seconds)

    def is_uploading(self) -> bool:
        return self._session.is_uploading

    def keep_alive(self) -> AbstractContextManager[OnBytes]:
        return self._session.busy("Skipping batches")

    def log(self, step: int, metrics: Metrics) -> None:
        self._session.log(step, metrics)

    def report(self, metrics: Metrics) -> None:
        self._session.report(metrics)

    def save(self, metrics: Metrics, snapshot: Callable[[], LazyFiles], older: Sequence[str]) -> None:
        self._session.save(metrics, snapshot, older)

    def wait(self) -> None:
        with self._session.stopwatch.measure("saving"):
            self._session.wait()


class FolderBackend(CheckpointBackend):
    """Keeps the two newest checkpoints of a plain process in a folder. A rename commits each."""

    def __init__(self, folder: str | os.PathLike[str], ranks: Ranks) -> None:
        if "://" in os.fspath(folder):
            raise InputError(f"folder must be a local path, not {folder}. The operator's `storage` takes URIs.")
        self._folder = Path(folder).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ranks = ranks
        checkpoints = self._checkpoints()
        if checkpoints:
            self.start = FolderReader(checkpoints[-1])

    def save(self, metrics: Metrics, snapshot: Callable[[], LazyFiles], older: Sequence[str]) -> None:
        draft = self._folder / ".checkpoint-draft"
        if self._ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        self._ranks.barrier()
        upload(Access().open(str(self._folder)), draft.name, make_files(snapshot()))
        self._ranks.barrier()
        if self._ranks.rank == 0:
            earlier = self._checkpoints()
            number = max(map(_number, earlier), default=0) + 1
            draft.rename(self._folder / f"checkpoint-{number:06d}")
            for path in earlier[:-1]:
                shutil.rmtree(path)
        self._ranks.barrier()

    def _checkpoints(self) -> list[Path]:
        named = (path for path in self._folder.iterdir() if re.fullmatch(r"checkpoint-\d{6,}", path.name))
        return sorted(named, key=_number)


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
