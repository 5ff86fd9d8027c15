"""One rank's side of checkpointing: it starts from a verified checkpoint, and uploads what the function reports."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ...checkpoint.reader import CheckpointRef
from ...checkpoint.writer import Files, files_in, upload
from ...run.entries import Checkpoint, Manifest
from ...run.errors import DamagedCheckpointError, InputError
from ...run.folder import attempt_path
from ...run.history import Row
from ...run.journal import entry_key
from ...run.outcome import Outcome
from ...run.store import Source
from ...run.values import plain_metrics
from ..common.process import ACCESS
from ..common.scratch import Scratch
from ..coordinator.coordinator import RankReport
from ..coordinator.group import RankInfo, Report, Start, WorkerLocation
from .context import AttemptContext
from .stacks import answer_with_stacks
from .staging import sample, stage

T = TypeVar("T")

LateFiles = Mapping[str, Callable[[], tuple[Source, int]]]
"""Files that are made only when their upload begins."""

_current: WorkerSession | None = None


def current() -> WorkerSession | None:
    """The reporter of the training that this process runs, if it runs one."""
    return _current


class WorkerSession:
    def __init__(self, brief: AttemptContext, seat: RankInfo, node: str) -> None:
        self.brief = brief
        self.seat = seat
        self.is_warm = False
        """Whether the starting checkpoint comes from `resume_from_checkpoint`."""
        self.saves_wanted = 0
        """Once `listen` was called: one for a node that is being drained, and one for a stop."""
        self.committed: Checkpoint | None = None
        self.started_from: Checkpoint | None = None
        self.last_row: Row | None = None
        self.after_report: Callable[[], None] = lambda: None
        self.before_finish: Callable[[], None] = lambda: None
        self._node = node
        self._store = ACCESS.open(brief.run_uri)
        self._scratch = Scratch(seat.token)
        self._start: Path | None = None
        self._asked = False
        self._calls = 0
        self._background = ThreadPoolExecutor(1, thread_name_prefix="xtrain-upload")
        self._pending: deque[Future[None]] = deque()
        self._lines: deque[tuple[int, float, Mapping[str, Any]]] = deque()
        self._lines_lock = threading.Lock()
        self._listener: threading.Thread | None = None
        self._over = False

    def begin(self) -> None:
        """Agree with the other ranks on a sound checkpoint, downloading it once for each node."""
        global _current
        place = WorkerLocation(
            self._node, os.getpid(), answer_with_stacks(self._scratch.path / f"stacks-{self.seat.rank}")
        )
        start: Start | None = self._ask("join", place)
        if self._store.read(entry_key(1)) is None:
            raise InputError(f"A worker's node cannot see {self._store.uri}. Use S3, or mount it on every node.")
        while start and self._start is None:
            folder, problem = self._fetch(start.stored)
            agreed = self._ask("checked", start.stored.uri, problem)
            if agreed.stored.uri == start.stored.uri:
                self._start, self.started_from, self.is_warm = folder, start.checkpoint, start.checkpoint is None
            else:
                shutil.rmtree(folder, ignore_errors=True)
            start = agreed
        os.environ.update(
            XTRAIN_RUN_ID="-".join(filter(None, (self.brief.run_id, self.brief.trial))),
            XTRAIN_RUN_URI=self.brief.run_uri,
            XTRAIN_ATTEMPT=str(self.brief.attempt),
            XTRAIN_START="fresh" if self._start is None else "warm" if self.is_warm else "resume",
        )
        _current = self

    def start_folder(self) -> Path | None:
        """A local, verified copy of the checkpoint to go on from. Ranks on one node share it."""
        self._asked = True
        return self._start

    def latest(self) -> str | None:
        """Where the newest checkpoint is: in storage if this start has reported one, else `start_folder`."""
        self.wait()
        if self.committed:
            return f"{self.brief.run_uri}/{self.committed.path}"
        return str(folder) if (folder := self.start_folder()) else None

    def report(self, metrics: Mapping[str, Any], folder: str | Path | None = None, then_delete: bool = False) -> None:
        """A barrier. The caller may delete or overwrite the folder as soon as this returns."""
        if folder is not None and not os.path.isdir(folder):
            raise FileNotFoundError(f"The checkpoint's folder {folder} does not exist. Report it before it is deleted.")
        files = {} if folder is None else files_in(os.path.abspath(folder))
        report = self._meet(metrics, {name: self.seat.size > 1 and sample(*file) for name, file in files.items()})
        mine = self._mine(report, files)
        if report.owners and self._in_background:
            staging = self._scratch.path / f"staged-{self.seat.rank}-{self._calls}"
            mine = stage(Path(folder or ""), mine, staging, may_link=then_delete)
            self._ask("barrier", ("staged", self._calls))  # ranks may share a folder, which any may then delete
            self._send(report, lambda: mine, afterwards=lambda: shutil.rmtree(staging, ignore_errors=True))
        else:
            self._send(report, lambda: mine)
        if folder and then_delete:
            shutil.rmtree(folder, ignore_errors=True)

    def save(self, metrics: Mapping[str, Any], files: LateFiles) -> None:
        """As `report`, with no copy: the sources must stay as they are until `wait` returns."""
        report = self._meet(metrics, dict.fromkeys(files))
        self._send(report, lambda: {name: make() for name, make in self._mine(report, files).items()})

    def wait(self) -> None:
        """Until all that was reported is committed. Raises what went wrong with it."""
        while self._pending:
            self._pending.popleft().result()

    @property
    def is_uploading(self) -> bool:
        return any(not future.done() for future in self._pending)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add rank 0's line to the history without waiting for anything. Values are read later, on another thread."""
        if self.seat.rank == 0:
            self._lines.append((step, time.time(), metrics))

    def listen(self) -> None:
        """From now on, keep `saves_wanted` current on rank 0, and send logged lines every second."""
        if self.seat.rank == 0 and self._listener is None:
            self._listener = threading.Thread(target=self._listen, daemon=True, name="xtrain-listen")
            self._listener.start()

    def kept(self) -> list[Checkpoint]:
        self.wait()
        return self._ask("kept")  # type: ignore[no-any-return]

    def finish(self) -> None:
        """The function returned."""
        self.before_finish()
        self._send_lines()
        self.wait()
        self._ask("returned")
        if self.brief.spec.keep_artifacts:
            self._ask("barrier", "end")
            self.keep_artifacts()

    def fail(self, error: BaseException) -> Outcome:
        """The function raised. What it had reported is committed before anyone acts on that."""
        outcome = Outcome.of(error, self.seat.rank)
        with suppress(Exception):
            self.brief.ask("failed", self.seat.trial, outcome, self.seat.token)
            self.wait()
            self._send_lines()
            self.keep_artifacts()
        return outcome

    def keep_artifacts(self) -> None:
        """Upload the working folder, once for each node. Ranks on a node share it."""
        if self.brief.spec.keep_artifacts and os.getcwd() != os.environ.get("XTRAIN_CODE_DIR"):
            with suppress(FileExistsError):
                (self._scratch.path / "artifacts-taken").mkdir()
                path = "/".join(filter(None, (attempt_path(self.brief.attempt, "artifacts"), self.seat.trial)))
                upload(self._store, path, files_in(os.getcwd()))

    def close(self) -> None:
        global _current
        if not self._over:
            _current, self._over = None, True
            self._background.shutdown(wait=False)
            self._scratch.close()

    @property
    def _in_background(self) -> bool:
        return self.brief.spec.background_upload and not self.seat.trial  # Tune decides on committed results

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self.brief.ask(method, self.seat, *arguments)

    def _meet(self, metrics: Mapping[str, Any], samples: Mapping[str, object]) -> Report:
        while self._pending and (samples or self._pending[0].done()):  # at most one checkpoint is in flight
            self._pending.popleft().result()
        self._send_lines()
        self._calls += 1
        report: Report = self._ask("report", self._calls, RankReport(plain_metrics(metrics), samples, self._asked))
        self.last_row = report.row
        return report

    def _mine(self, report: Report, files: Mapping[str, T]) -> Mapping[str, T]:
        return {name: file for name, file in files.items() if report.owners[name] == self.seat.rank}

    def _send(self, report: Report, files: Callable[[], Files], afterwards: Callable[[], None] | None = None) -> None:
        call = self._calls

        def send() -> None:
            if path := report.row.checkpoint:
                try:
                    outcome: Manifest | str = upload(self._store, path, files())
                except Exception as error:  # the other ranks wait to hear of it
                    outcome = f"Rank {self.seat.rank}: {error}"
                if afterwards:
                    afterwards()
                self.committed = self._ask("uploaded", call, outcome)
            if self.brief.relay:
                self._ask("hand_over", call, report)

        if report.row.checkpoint or self.brief.relay:
            self._pending.append(self._background.submit(send))
            if not self._in_background:
                self.wait()
        self.after_report()

    def _send_lines(self) -> None:
        with self._lines_lock:  # lines must reach the ledger before the report that follows them
            taken = [self._lines.popleft() for _ in range(len(self._lines))]
            if taken:
                self._ask("log", [(step, at, plain_metrics(metrics)) for step, at, metrics in taken])

    def _listen(self) -> None:
        try:
            while not self._over:
                self.saves_wanted = self._ask("listen", 1.0)
                self._send_lines()
        except Exception as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            self._pending.append(failed)

    def _fetch(self, stored: CheckpointRef) -> tuple[Path, str | None]:
        """The first rank on a node downloads, and the others find its verdict."""
        folder = self._scratch.path / f"start-{hashlib.sha256(stored.uri.encode()).hexdigest()[:12]}"
        with folder.with_suffix(".verdict").open("a+") as verdict:
            fcntl.flock(verdict, fcntl.LOCK_EX)
            verdict.seek(0)
            if not (said := verdict.read()):
                try:
                    stored.download(ACCESS, folder)
                    said = "sound"
                except DamagedCheckpointError as error:
                    said = str(error)
                verdict.write(said)
        return folder, None if said == "sound" else said
