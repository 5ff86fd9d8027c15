"""Where checkpoints and metrics go: to the run, to a folder, or nowhere."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

from ..checkpoint.writer import upload
from ..run.errors import InputError
from ..run.store import Access
from ..runtime.worker.session import LateFiles, WorkerSession
from .ranks import Ranks

Metrics = Mapping[str, Any]


class CheckpointBackend:
    """Keeps nothing."""

    start: Path | None = None
    is_warm = False
    ranks_checkpoints = False
    """Whether someone picks checkpoints by their metrics."""

    def saves_wanted(self) -> int:
        return 0

    def is_busy(self) -> bool:
        return False

    def log(self, step: int, metrics: Metrics) -> None:
        """Add a line to the history."""

    def report(self, metrics: Metrics) -> None:
        """Hand in a result without a checkpoint."""

    def save(self, metrics: Metrics, snapshot: Callable[[], LateFiles]) -> None:
        """Call `snapshot` once the memory of the one before is free, and keep its files."""

    def wait(self) -> None:
        """Until all that was saved is safe."""


class RunBackend(CheckpointBackend):
    _taken: ClassVar[WeakSet[WorkerSession]] = WeakSet()

    def __init__(self, reporter: WorkerSession, at_return: Callable[[], None]) -> None:
        if reporter in self._taken:
            raise InputError(
                "A training has one Loop. For a second phase, call loop.epochs() again with a higher count."
            )
        self._taken.add(reporter)
        self._reporter = reporter
        self.start, self.is_warm = reporter.start_folder(), reporter.is_warm
        self.ranks_checkpoints = bool(reporter.seat.trial or reporter.brief.spec.metric)
        reporter.listen()
        # A generator cannot tell a `break` from an exception. Only the function's return can.
        reporter.before_finish = at_return

    def saves_wanted(self) -> int:
        return self._reporter.saves_wanted

    def is_busy(self) -> bool:
        return self._reporter.is_uploading

    def log(self, step: int, metrics: Metrics) -> None:
        self._reporter.log(step, metrics)

    def report(self, metrics: Metrics) -> None:
        self._reporter.report(metrics)

    def save(self, metrics: Metrics, snapshot: Callable[[], LateFiles]) -> None:
        self._reporter.wait()
        self._reporter.save(metrics, snapshot())

    def wait(self) -> None:
        self._reporter.wait()


class FolderBackend(CheckpointBackend):
    """The two newest checkpoints. One exists once its folder has been renamed."""

    def __init__(self, folder: str | os.PathLike[str], ranks: Ranks) -> None:
        if "://" in os.fspath(folder):
            raise InputError(f"folder must be a local path, not {folder}. The operator's `storage` takes URIs.")
        self._folder = Path(folder).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ranks = ranks
        self.start = next(reversed(self._checkpoints()), None)

    def save(self, metrics: Metrics, snapshot: Callable[[], LateFiles]) -> None:
        draft = self._folder / ".checkpoint-draft"
        if self._ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        self._ranks.barrier()
        upload(Access().open(str(self._folder)), draft.name, {name: make() for name, make in snapshot().items()})
        self._ranks.barrier()
        if self._ranks.rank == 0:
            older = self._checkpoints()
            draft.rename(self._folder / f"checkpoint-{_number(older[-1]) + 1 if older else 1:06d}")
            for path in older[:-1]:
                shutil.rmtree(path)
        self._ranks.barrier()

    def _checkpoints(self) -> list[Path]:
        named = (path for path in self._folder.iterdir() if re.fullmatch(r"checkpoint-\d{6,}", path.name))
        return sorted(named, key=_number)


def _number(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
