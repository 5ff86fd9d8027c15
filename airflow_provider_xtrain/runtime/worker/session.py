"""One rank's side of checkpointing: it starts from a verified checkpoint, and uploads what the function reports."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...checkpoint.node_cache import fetch_once
from ...checkpoint.writer import LazyFiles, empty_folders, files_in, files_named, make_files, unchanged, upload
from ...run.entries import Checkpoint, Manifest
from ...run.errors import InputError, StorageError, XTrainError
from ...run.folder import attempt_path
from ...run.history import Row
from ...run.journal import entry_key
from ...run.outcome import Outcome
from ...run.values import plain_metrics
from ..common.process import ACCESS
from ..common.scratch import Scratch
from ..common.user_code import hint_for_missing_file
from ..coordinator.commits import Commits
from ..coordinator.messages import Assignment, RankInfo, RankReport, WorkerLocation
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.resume import Resume
from .context import AttemptContext
from .stacks import dump_stacks_on_signal
from .staging import sample, stage

_current: WorkerSession | None = None


def current_session() -> WorkerSession | None:
    """The session of the training that this process runs, if it runs one."""
    return _current


class WorkerSession:
    def __init__(self, context: AttemptContext, rank_info: RankInfo, node: str) -> None:
        self.context = context
        self.rank_info = rank_info
        self._call = context.coordinator.call
        self.is_warm = False
        """Whether the starting checkpoint comes from `resume_from_checkpoint`."""
        self.save_requests = 0
        """How often a `Loop` was asked to save at once: for a node that is being drained, and for a stop."""
        self._committed_path: str | None = None
        self.started_from: Checkpoint | None = None
        self.last_row: Row | None = None
        self.after_report: Callable[[], None] = lambda: None
        self._finish_loop: Callable[[], None] | None = None
        self._node = node
        self._store = ACCESS.open(context.run_uri)
        self._scratch = Scratch(rank_info.group_id)
        self._start: Path | None = None
        self._asked_for_checkpoint = False
        self._calls = 0
        self._background = ThreadPoolExecutor(1, thread_name_prefix="xtrain-upload")
        self._pending: deque[Future[None]] = deque()
        self._lines: deque[tuple[int, float, Mapping[str, Any]]] = deque()
        self._lines_lock = threading.Lock()
        self._closed = False

    def begin(self) -> None:
        """Agree with the other ranks on a valid checkpoint, downloading it once for each node."""
        global _current
        location = WorkerLocation(
            self._node, os.getpid(), dump_stacks_on_signal(self._scratch.path / f"stacks-{self.rank_info.rank}")
        )
        start = self._call(Resume.join, self.rank_info, location)
        if self._store.read(entry_key(1)) is None:
            raise InputError(f"A worker's node cannot see {self._store.uri}. Use S3, or mount it on every node.")
        while start and self._start is None:
            folder, problem = fetch_once(start.ref, ACCESS, self._scratch.path)
            agreed = self._call(Resume.agree_on_checkpoint, self.rank_info, start.ref.uri, problem)
            if agreed.ref.uri == start.ref.uri:
                self._start, self.started_from, self.is_warm = folder, start.checkpoint, start.checkpoint is None
            else:
                shutil.rmtree(folder, ignore_errors=True)
            start = agreed
        os.environ.update(
            XTRAIN_RUN_ID="-".join(filter(None, (self.context.run_id, self.context.trial))),
            XTRAIN_RUN_URI=self.context.run_uri,
            XTRAIN_ATTEMPT=str(self.context.attempt),
            XTRAIN_START="fresh" if self._start is None else "warm" if self.is_warm else "resume",
        )
        _current = self

    def start_folder(self) -> Path | None:
        """A local, verified copy of the checkpoint to go on from. Ranks on one node share it."""
        self._asked_for_checkpoint = True
        return self._start

    def latest(self) -> str | None:
        """Where the newest checkpoint is: in storage if these workers have reported one, else `start_folder`."""
        self.wait()
        if self._committed_path:
            return f"{self.context.run_uri}/{self._committed_path}"
        return str(folder) if (folder := self.start_folder()) else None

    def report(self, metrics: Mapping[str, Any], folder: str | Path | None = None, then_delete: bool = False) -> None:
        """Every rank calls this, and waits for the others. The folder may be changed as soon as it returns."""
        if folder is not None and not os.path.isdir(folder):
            raise FileNotFoundError(f"The checkpoint's folder {folder} does not exist. Report it before it is deleted.")
        path = Path(os.path.abspath(folder or ""))
        files, folders = ({}, []) if folder is None else (files_in(path), empty_folders(path))
        samples = {name: self.rank_info.world_size > 1 and sample(*file) for name, file in files.items()}
        assignment = self._pair_with_other_ranks(metrics, samples, folders)
        if assignment.row.checkpoint and self._in_background:
            staging = self._scratch.path / f"staged-{self.rank_info.rank}-{self._calls}"
            with unchanged(path, assignment.files):
                stage(path, assignment.files, staging, may_link=then_delete)
            # Ranks may share a folder, so none may go on and delete it before all have copied their files.
            self._call(Rendezvous.barrier, self.rank_info, ("staged", self._calls))
            self._upload_and_commit(assignment, partial(self._upload_folder, staging, assignment.files, True))
        else:
            self._upload_and_commit(assignment, partial(self._upload_folder, path, assignment.files, False))
        if folder and then_delete:
            shutil.rmtree(folder, ignore_errors=True)

    def save(self, metrics: Mapping[str, Any], files: LazyFiles) -> None:
        """As `report`, with no copy: the sources must stay as they are until `wait` returns."""
        assignment = self._pair_with_other_ranks(metrics, dict.fromkeys(files), [])
        assigned = {name: files[name] for name in assignment.files}
        self._upload_and_commit(assignment, lambda path: upload(self._store, path, make_files(assigned)))

    def wait(self) -> None:
        """Wait until all that was reported is committed. Raises if an upload or a commit failed."""
        while self._pending:
            self._pending.popleft().result()

    @property
    def is_uploading(self) -> bool:
        return any(not future.done() for future in self._pending)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add rank 0's line to the history without waiting for anything. Values are read later, on another thread."""
        if self.rank_info.rank == 0:
            self._lines.append((step, time.time(), metrics))

    def attach_loop(self, finish: Callable[[], None]) -> None:
        """`finish` is called when the function returns. Rank 0 now polls for `save_requests`, and sends its logs."""
        if self._finish_loop:
            raise InputError(
                "A training has one Loop. For a second phase, call loop.epochs() again with a higher count."
            )
        self._finish_loop = finish
        if self.rank_info.rank == 0:
            threading.Thread(target=self._poll_save_requests, daemon=True, name="xtrain-poll").start()

    def kept(self) -> list[Checkpoint]:
        self.wait()
        return self._call(Commits.kept, self.rank_info.trial)

    def finish(self) -> None:
        """Call this when the user's function has returned. It waits for the last commit."""
        if self._finish_loop:
            self._finish_loop()
        self._send_lines()
        self.wait()
        self._call(Commits.function_returned, self.rank_info)
        if self.context.spec.keep_artifacts:
            self._call(Rendezvous.barrier, self.rank_info, "end")
            self.keep_artifacts()

    def fail(self, error: BaseException) -> Outcome:
        """Call this when the user's function has raised. It records the failure, then waits for pending commits."""
        outcome = Outcome.of(error, self.rank_info.rank)
        outcome = replace(outcome, message=outcome.message + hint_for_missing_file(error))
        with suppress(Exception):
            self._call(Rendezvous.record_failure, self.rank_info.trial, outcome, self.rank_info.group_id)
            self.wait()
            self._send_lines()
            self.keep_artifacts()
        return outcome

    def keep_artifacts(self) -> None:
        """Upload the working folder, once for each node. Ranks on a node share it."""
        if self.context.spec.keep_artifacts and os.getcwd() != os.environ.get("XTRAIN_CODE_DIR"):
            with suppress(FileExistsError):
                (self._scratch.path / "artifacts-taken").mkdir()
                path = "/".join(filter(None, (attempt_path(self.context.attempt, "artifacts"), self.rank_info.trial)))
                upload(self._store, path, files_in(os.getcwd()))

    def close(self) -> None:
        global _current
        if not self._closed:
            _current, self._closed = None, True
            self._background.shutdown(wait=False)
            self._scratch.close()

    @property
    def _in_background(self) -> bool:
        return self.context.spec.background_upload and not self.rank_info.trial  # Tune may see only committed results

    def _pair_with_other_ranks(
        self, metrics: Mapping[str, Any], samples: Mapping[str, object], folders: list[str]
    ) -> Assignment:
        while self._pending and (samples or self._pending[0].done()):  # at most one checkpoint uploads at a time
            self._pending.popleft().result()
        self._send_lines()
        self._calls += 1
        own = RankReport(plain_metrics(metrics), samples, self._asked_for_checkpoint, folders)
        assignment = self._call(Commits.report, self.rank_info, self._calls, own, self.context.relay)
        self.last_row = assignment.row
        return assignment

    def _upload_folder(self, folder: Path, names: list[str], then_delete: bool, path: str) -> Manifest:
        try:
            with unchanged(folder, names):
                return upload(self._store, path, files_named(folder, names))
        finally:
            if then_delete:
                shutil.rmtree(folder, ignore_errors=True)

    def _upload_and_commit(self, assignment: Assignment, upload_to: Callable[[str], Manifest]) -> None:
        call = self._calls

        def send() -> None:
            if path := assignment.row.checkpoint:
                try:
                    uploaded: Manifest | XTrainError = upload_to(path)
                except Exception as error:  # sent on, because the other ranks wait for this one in the commit
                    kind = type(error) if isinstance(error, XTrainError) else StorageError
                    uploaded = kind(f"Rank {self.rank_info.rank}: {error}")
                self._committed_path = self._call(Commits.finish_upload, self.rank_info, call, uploaded)
            if self.context.relay:
                self._call(Rendezvous.relay_report, self.rank_info, call)

        if assignment.row.checkpoint or self.context.relay:
            self._pending.append(self._background.submit(send))
            if not self._in_background:
                self.wait()
        self.after_report()

    def _send_lines(self) -> None:
        with self._lines_lock:  # lines must reach the coordinator before the report that follows them
            taken = [self._lines.popleft() for _ in range(len(self._lines))]
            if taken:
                lines = [(step, at, plain_metrics(metrics)) for step, at, metrics in taken]
                self._call(Progress.log_metrics, self.rank_info, lines)

    def _poll_save_requests(self) -> None:
        try:
            while not self._closed:
                self.save_requests = self._call(Rendezvous.wait_for_save_request, self.rank_info, 1.0)
                self._send_lines()
        except Exception as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            self._pending.append(failed)
