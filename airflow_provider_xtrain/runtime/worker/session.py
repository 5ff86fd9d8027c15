"""One rank's side of checkpointing: it starts from a verified checkpoint, and uploads what the function reports."""

from __future__ import annotations

import os
import shutil
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...checkpoint.artifacts import artifacts_path
from ...checkpoint.reader import CheckpointReader
from ...checkpoint.ref import CheckpointRef
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, LazyFiles, empty_folders, files_in, total_size, upload
from ...run.errors import DamagedCheckpointError, InputError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.entries import LISTING_FILE, Checkpoint, Manifest
from ...run.journal.journal import entry_key
from ...run.logs import ignoring
from ...run.values import Json, plain_metrics
from ..common.process import ACCESS
from ..common.scratch import Scratch
from ..common.user_code import hint_for_missing_file
from ..coordinator.commits import Commits
from ..coordinator.group import OtherRankFailedError
from ..coordinator.messages import Assignment, RankInfo, RankReport, WorkerLocation
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.resume import Resume
from ..forkserver.messages import COLD_START_VARIABLE
from .context import AttemptContext
from .inputs import NodeInput
from .meter import metered
from .node_cache import NodeCache
from .stacks import dump_stacks_on_signal
from .staging import checksum
from .start import StartReader
from .stopwatch import Stopwatch
from .uploader import StoredCheckpoint, Uploader
from .working_folder import WorkingFolder

_current: WorkerSession | None = None


def current_session() -> WorkerSession | None:
    """The session of the training that this process runs, if it runs one."""
    return _current


class WorkerSession:
    def __init__(
        self, context: AttemptContext, rank_info: RankInfo, node: str, gpus: float = 0, gpu_ids: Sequence[object] = ()
    ) -> None:
        self.context = context
        self.rank_info = rank_info
        self._call = context.coordinator.call
        self.save_requests = 0
        """How often a `Loop` was asked to save at once: for a node that is being drained, and for a stop."""
        self.longest_step = 0.0
        """Seconds between two moments at which a `Loop` could have saved. A stop allows for them."""
        self.last_row: Row | None = None
        self.after_report: Callable[[], None] = lambda: None
        self.before_loop: Callable[[], None] = lambda: None
        self.working_folder = WorkingFolder()
        self._inputs: list[NodeInput] = []
        self._finish_loop: Callable[[], None] | None = None
        self.stopwatch = Stopwatch(context, rank_info)
        self.node = node
        self._gpus = gpus
        self._gpu_ids = list(map(str, gpu_ids))
        self.store = ACCESS.open(context.run_uri)
        self._job_scratch = context.open_job_scratch()
        self._scratch = Scratch(rank_info.group_id, self._job_scratch.path / "workers")
        self._cache = NodeCache(self._job_scratch.path, rank_info)
        self._uploader = Uploader(context, rank_info, self._cache)
        self._start: StartReader | None = None
        self._asked_for_checkpoint = False
        self._calls = 0
        self._paired_at = 0.0
        self._lines: deque[tuple[int, float, Mapping[str, Any]]] = deque()
        self._lines_lock = threading.Lock()
        self._failed = self._closed = False

    def begin(self, load_now: bool = False, has_joined: bool = False) -> None:
        """Join the other ranks, and learn which checkpoint to start from.

        With `load_now`, a single rank also fetches it, and so can fall back from a damaged one without a restart.
        `has_joined` is for a script's process, whose parent is the rank that joined.
        """
        global _current
        stacks_file = dump_stacks_on_signal(self._scratch.path / f"stacks-{self.rank_info.rank}")
        location = WorkerLocation(
            self.node,
            os.getpid(),
            stacks_file,
            os.environ.get(COLD_START_VARIABLE),
            self._gpus,
            self._gpu_ids,
            socket.gethostname(),
            os.environ.get("XTRAIN_KUBERNETES_NODE", ""),
        )
        start = self._call(Resume.move if has_joined else Resume.join, self.rank_info, location)
        self.stopwatch.start()
        if self.store.read(entry_key(1)) is None:
            raise InputError(f"A worker's node cannot see {self.store.uri}. Use S3, or mount it on every node.")
        self._start = StartReader(self.context, self.rank_info, start, self._cache, self.stopwatch) if start else None
        self._cache.remove_leftovers()
        if load_now and self._start:
            try:
                self._start.whole_folder()
            except DamagedCheckpointError:
                if not self._call(Resume.falls_back, self.rank_info.trial):
                    raise
                return self.begin(load_now)
        os.environ.update(
            XTRAIN_RUN_ID="-".join(filter(None, (self.context.run_id, self.context.trial))),
            XTRAIN_RUN_URI=self.context.run_uri,
            XTRAIN_ATTEMPT=str(self.context.attempt),
            XTRAIN_START="fresh" if self._start is None else "warm" if self.is_warm else "resume",
        )
        _current = self
        return None

    @property
    def scratch(self) -> Path:
        """A folder of these workers on this node."""
        return self._scratch.path

    @property
    def job_scratch(self) -> Path:
        """A folder on this node that lasts until the job ends."""
        return self._job_scratch.path

    @property
    def started_from(self) -> Checkpoint | None:
        return self._start.checkpoint if self._start else None

    @property
    def is_warm(self) -> bool:
        """Whether the starting checkpoint comes from `resume_from_checkpoint`."""
        return self._start is not None and self.started_from is None

    @property
    def has_loop(self) -> bool:
        return self._finish_loop is not None

    def start_reader(self) -> CheckpointReader | None:
        """Of the checkpoint to go on from. Ranks on one node share what they fetch."""
        self._asked_for_checkpoint = True
        if self.started_from and LISTING_FILE in self.started_from.files:  # it is a script's folder, and is put back
            return None
        return self._start

    @property
    def starting_point(self) -> StartReader | None:
        """As `start_reader`, without noting that the user's code has asked for it."""
        return self._start

    def use_working_folder(self, folder: Path) -> None:
        """Record where the user's code runs, and put the task's inputs there."""
        self.working_folder.path = folder
        for path, uri in self.context.spec.inputs.items():
            self._inputs.append(NodeInput(path, uri))
            with self.stopwatch.measure("loading"):
                self.working_folder.inputs.update(self._inputs[-1].place(folder, self.busy))

    def start_folder(self) -> Path | None:
        return reader.whole_folder() if (reader := self.start_reader()) else None

    def committed_uri(self) -> str | None:
        """Of the newest checkpoint that these workers have reported."""
        self.wait()
        return self._uploader.committed_path and f"{self.context.run_uri}/{self._uploader.committed_path}"

    def latest_reader(self) -> CheckpointReader | None:
        """Of the newest checkpoint: the last that these workers have reported, or else `start_reader`."""
        if not (uri := self.committed_uri()):
            return self.start_reader()
        newest = self.kept()[-1]
        return self._cache.copy_of(CheckpointRef(uri, newest.files, newest.folders))

    def report(self, metrics: Mapping[str, Any], folder: str | Path | None = None, then_delete: bool = False) -> None:
        """Every rank calls this, and waits for the others. The folder may be changed as soon as it returns."""
        if folder is not None and not os.path.isdir(folder):
            raise FileNotFoundError(f"The checkpoint's folder {folder} does not exist. Report it before it is deleted.")
        path = Path(os.path.abspath(folder or ""))
        files, folders = ({}, []) if folder is None else (files_in(path), empty_folders(path))
        assignment = self._pair_with_other_ranks(metrics, list(files), folders, on_disk=files)
        if assignment.has_files and self._in_background:
            self._uploader.submit(assignment, self._uploader.stage(assignment, path, may_link=then_delete))
        else:
            self._uploader.submit(assignment, partial(self._uploader.upload_folder, assignment, path))
        self._end_report(assignment)
        if folder and then_delete:
            shutil.rmtree(folder, ignore_errors=True)

    def report_stored(self, metrics: Mapping[str, Any], stored: StoredCheckpoint, wait_for_copy: bool) -> None:
        """As `report`. Without `wait_for_copy`, the user's folder must stay as it is until the commit."""
        assignment = self._pair_with_other_ranks(metrics, [], is_stored=True)
        self._uploader.stage_stored(assignment, stored)
        if assignment.has_files and self._in_background:  # another rank has reported a local folder
            self._uploader.stage(assignment, Path(), may_link=False)
        self._uploader.submit(assignment, stored=stored)
        if wait_for_copy:
            stored.copied.wait()
        self._end_report(assignment)

    def save(self, metrics: Mapping[str, Any], snapshot: Callable[[], LazyFiles], older: Sequence[str] = ()) -> None:
        """As `report`, from memory. `snapshot` is called once the last upload has ended, so it may reuse buffers.

        `older` names the metrics that are from earlier steps.
        """
        with self.stopwatch.measure("saving"):
            self.wait()
            with self.busy("Copying the state", saves=True):
                files = snapshot()
        assignment = self._pair_with_other_ranks(metrics, list(files), older=older)
        self._uploader.submit(assignment, partial(self._uploader.upload_from_memory, assignment, files))
        self._end_report(assignment)

    def report_with_upload(self, metrics: Json, name: str, upload_own: Callable[[Assignment], Manifest]) -> None:
        """As `report`. The checkpoint has a file of this name, and those that the ranks' `upload_own` put there."""
        assignment = self._pair_with_other_ranks(metrics, [name])
        self._uploader.submit(assignment, partial(upload_own, assignment))
        self._end_report(assignment)

    def wait_for_upload(self, timeout: float) -> None:
        """As `wait`, but for no longer than this."""
        wait(list(self._uploader.pending), timeout)
        for future in list(self._uploader.pending):
            if future.done():
                future.result()

    def wait(self) -> None:
        """Wait until all that was reported is committed. Raises if an upload or a commit failed."""
        self._uploader.wait()

    @property
    def is_uploading(self) -> bool:
        return any(not future.done() for future in list(self._uploader.pending))

    def busy(self, label: str, total: int = 0, saves: bool = False) -> AbstractContextManager[OnBytes]:
        """For long work that is not a stall while it calls the function that this yields."""
        return metered(self.context, self.rank_info, label, total, saves)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add rank 0's line to the history without waiting for anything. Values are read later, on another thread."""
        if self.rank_info.rank == 0:
            self._lines.append((step, time.time(), metrics))

    def attach_loop(self, finish: Callable[[], None]) -> None:
        """`finish` is called when the function returns. Rank 0 now polls for `save_requests`, and sends its logs."""
        self.before_loop()
        if self._finish_loop:
            raise InputError(
                "A training has one Loop. For a second phase, call loop.epochs() again with a higher count."
            )
        self._finish_loop = finish
        if self.rank_info.rank == 0:
            self.start_polling_save_requests()

    def start_polling_save_requests(self) -> None:
        threading.Thread(target=self._poll_save_requests, daemon=True, name="xtrain-poll").start()

    def kept(self) -> list[Checkpoint]:
        self.wait()
        return self._call(Commits.kept, self.rank_info.trial)

    def flush(self) -> None:
        """Let a `Loop` make its last save, and wait until all is committed."""
        if self._finish_loop:
            self._finish_loop()
        self._raise_damage()
        self.send_lines()
        with self.stopwatch.measure("saving"):
            self.wait()

    def finish(self) -> None:
        """Call this when the user's function has returned."""
        self.flush()
        self._call(Commits.function_returned, self.rank_info, self.working_folder.some_new_names())
        spec = self.context.spec
        has_checkpoint = bool(self.started_from or self._uploader.committed_path)
        if not spec.script and spec.keeps_artifacts_at_end(has_checkpoint):
            try:
                self._call(Rendezvous.barrier, self.rank_info, "end")
            except OtherRankFailedError:
                return
            self._upload_working_folder()

    def record_failure(self, error: BaseException) -> Outcome:
        outcome = Outcome.of((self._start and self._start.damage) or error, self.rank_info.rank)
        outcome = replace(outcome, message=outcome.message + hint_for_missing_file(error))
        with ignoring(Exception):
            self._call(Rendezvous.record_failure, self.rank_info.trial, outcome, self.rank_info.group_id)
        return outcome

    def fail(self, error: BaseException) -> Outcome:
        """Call this when the user's function has raised. It records the failure, then waits for pending commits."""
        self._failed = True
        outcome = self.record_failure(error)
        with ignoring(Exception):
            self.wait()
            self.send_lines()
            if not self.context.spec.script:
                self.keep_artifacts()
        return outcome

    def keep_artifacts(self) -> None:
        """Upload the working folder, once for each node. Ranks on a node share it."""
        if not self.context.spec.keeps_artifacts:
            return
        if self.working_folder.upload_artifacts:
            self.working_folder.upload_artifacts()
        elif not self.context.spec.script:
            self._upload_working_folder()

    def _upload_working_folder(self) -> None:
        with ignoring(FileExistsError):
            (self._scratch.path / "artifacts-taken").mkdir()
            path = artifacts_path(self.context.attempt, self.rank_info.trial, self.context.stage)
            files = self.working_folder.artifacts()
            with self.busy("Uploading the artifacts", total_size(files)) as on_bytes:
                upload(self.store, path, files, on_bytes)

    def close(self) -> None:
        global _current
        if not self._closed:
            _current, self._closed = None, True
            self._uploader.close()
            for node_input in self._inputs:
                node_input.close()
            self._cache.close(keep=self._failed or not self.rank_info.trial)  # another rank may still fail
            self._scratch.close()
            self._job_scratch.release()

    def _raise_damage(self) -> None:
        if self._start and self._start.damage:
            raise self._start.damage

    def _pair_with_other_ranks(
        self,
        metrics: Mapping[str, Any],
        names: Sequence[str],
        folders: Sequence[str] = (),
        is_stored: bool = False,
        older: Sequence[str] = (),
        on_disk: Files | None = None,
    ) -> Assignment:
        self._raise_damage()
        if (names or is_stored) and self.is_uploading:  # at most one checkpoint uploads at a time
            with self.stopwatch.measure("saving"):
                self.wait()
        self._uploader.wait(only_finished=True)
        self.send_lines()
        self._calls += 1
        own = RankReport(plain_metrics(metrics), names, self._asked_for_checkpoint, folders, is_stored, older)
        assignment = self._call(Commits.report, self.rank_info, self._calls, own, self.context.relay)
        self.last_row, self._paired_at = assignment.row, time.monotonic()
        if assignment.shared_names is not None:
            assignment = replace(assignment, own_versions=self._compare_with_other_ranks(assignment, on_disk or {}))
        return assignment

    def _compare_with_other_ranks(self, assignment: Assignment, files: Files) -> list[str]:
        """Returns the names of this rank's files that differ from those of the lowest rank that has them."""
        shared = {name: files[name] for name in assignment.shared_names or () if name in files}
        with self.busy("Comparing the ranks' files", total_size(shared), saves=True) as on_bytes:
            own = {name: checksum(source, on_bytes) for name, (source, _) in shared.items()}
        ranks = self._call(Rendezvous.all_gather, self.rank_info, ("checksums", assignment.call), own)
        lowest: dict[str, int] = {}
        for checksums in reversed(ranks):
            lowest |= checksums
        return [name for name in own if own[name] != lowest[name]]

    def _end_report(self, assignment: Assignment) -> None:
        if not self._in_background:
            self.wait()
        if assignment.row.checkpoint:
            self.stopwatch.count("saving", time.monotonic() - self._paired_at)
        self.after_report()

    @property
    def _in_background(self) -> bool:
        return self.context.spec.background_upload and not self.rank_info.trial  # Tune may see only committed results

    def send_lines(self) -> None:
        with self._lines_lock:  # lines must reach the coordinator before the report that follows them
            taken = [self._lines.popleft() for _ in range(len(self._lines))]
            if taken:
                lines = [(step, at, plain_metrics(metrics)) for step, at, metrics in taken]
                self._call(Progress.log_metrics, self.rank_info, lines)

    def _poll_save_requests(self) -> None:
        try:
            while not self._closed:
                self.save_requests = self._call(
                    Rendezvous.wait_for_save_request, self.rank_info, 1.0, self.longest_step
                )
                self.send_lines()
        except Exception as error:
            failed: Future[None] = Future()
            failed.set_exception(error)
            self._uploader.pending.append(failed)
