"""One rank's side of a training: it joins the others, gets its starting checkpoint, reports, and ends."""

from __future__ import annotations

import logging
import os
import shutil
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...checkpoint.reader import CheckpointReader
from ...checkpoint.ref import CheckpointRef
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, LazyFiles, empty_folders, files_in
from ...run.errors import DamagedCheckpointError, InputError
from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.journal.entries import LISTING_FILE, Checkpoint, Manifest
from ...run.journal.journal import entry_key
from ...run.logs import ignoring
from ...run.values import plain_metrics
from ..common.process import ACCESS
from ..common.scratch import Scratch
from ..common.user_code import hint_for_missing_file
from ..coordinator.commits import Commits
from ..coordinator.group import AFTER_RETURN, OtherRankFailedError
from ..coordinator.messages import Assignment, RankInfo, RankReport, WorkerLocation
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..coordinator.resume import Resume
from ..coordinator.returns import Returns
from ..forkserver.messages import COLD_START_VARIABLE
from .artifacts import ArtifactUploader
from .context import AttemptContext
from .inputs import NodeInput
from .meter import metered
from .node_cache import NodeCache
from .poller import Poller
from .stacks import dump_stacks_on_signal
from .start import StartReader
from .stopwatch import Stopwatch
from .uploader import StoredCheckpoint, Uploader
from .working_folder import WorkingFolder

log = logging.getLogger(__name__)
T = TypeVar("T")

_current: WorkerSession | None = None


def current_session() -> WorkerSession | None:
    """Returns the session of the training that this process runs, if it runs one."""
    return _current


class WorkerSession:
    def __init__(
        self, context: AttemptContext, rank_info: RankInfo, node: str, gpus: float = 0, gpu_ids: Sequence[object] = ()
    ) -> None:
        self.context = context
        self.rank_info = rank_info
        self.node = node
        self.store = ACCESS.open(context.run_uri)
        self.stopwatch = Stopwatch(context, rank_info)
        self.working_folder = WorkingFolder()
        self.artifacts = ArtifactUploader(context, rank_info)
        self.starting_point: StartReader | None = None
        """The checkpoint to start from. Unlike `start_reader`, this does not count as the user's code asking for it."""
        self.last_row: Row | None = None
        self.after_report: Callable[[], None] = lambda: None
        self.before_loop: Callable[[], None] = lambda: None
        self._call = context.coordinator.call
        self._gpus = gpus
        self._gpu_ids = list(map(str, gpu_ids))
        self._job_scratch = context.open_job_scratch()
        self._scratch = Scratch(rank_info.group_id, self._job_scratch.path / "workers")
        self._cache = NodeCache(self._job_scratch.path, rank_info)
        self._uploader = Uploader(context, rank_info, self._cache)
        self.poller = Poller(context, rank_info, on_error=self._uploader.add_failure)
        self._inputs: list[NodeInput] = []
        self._finish_loop: Callable[[], None] | None = None
        self._asked_for_checkpoint = False
        self._calls = 0
        self._paired_at = 0.0
        self._failed = False

    def begin(self, load_now: bool = False, has_joined: bool = False) -> None:
        """Join the other ranks, and learn which checkpoint to start from.

        With `load_now`, a single rank also fetches it, and so can fall back from a damaged one without a restart.
        `has_joined` is for a script's process, whose parent is the rank that joined.
        """
        global _current
        self._join(has_joined)
        while load_now and not self._fetch_start():
            self._join(has_joined=False)
        os.environ.update(
            XTRAIN_RUN_ID="-".join(filter(None, (self.context.run_id, self.context.trial))),
            XTRAIN_RUN_URI=self.context.run_uri,
            XTRAIN_ATTEMPT=str(self.context.attempt),
            XTRAIN_START=self._kind_of_start(),
        )
        _current = self

    @property
    def scratch(self) -> Path:
        """A folder of these workers on this node."""
        return self._scratch.path

    @property
    def started_from(self) -> Checkpoint | None:
        return self.starting_point.checkpoint if self.starting_point else None

    @property
    def is_warm(self) -> bool:
        """Whether the starting checkpoint comes from `resume_from_checkpoint`."""
        return self.starting_point is not None and self.started_from is None

    def start_reader(self) -> CheckpointReader | None:
        """Returns a reader of the checkpoint to start from. Ranks on one node share what they fetch."""
        self._asked_for_checkpoint = True
        if self.started_from and LISTING_FILE in self.started_from.files:  # it is a script's folder, and is put back
            return None
        return self.starting_point

    def use_working_folder(self, folder: Path) -> None:
        """Record where the user's code runs, and put the task's inputs there."""
        self.working_folder.path = folder
        for path, uri in self.context.spec.inputs.items():
            node_input = NodeInput(path, uri)
            self._inputs.append(node_input)
            with self.stopwatch.measure("loading"):
                names = node_input.place(folder, self.busy)
            self.working_folder.inputs.update(names)

    def start_folder(self) -> Path | None:
        reader = self.start_reader()
        return reader.whole_folder() if reader else None

    def committed_uri(self) -> str | None:
        """Returns the URI of the newest checkpoint that these workers have reported."""
        self.wait()
        path = self._uploader.committed_path
        return f"{self.context.run_uri}/{path}" if path else None

    def latest_reader(self) -> CheckpointReader | None:
        """Returns a reader of the last checkpoint that these workers have reported, or else `start_reader`."""
        uri = self.committed_uri()
        if uri is None:
            return self.start_reader()
        newest = self.kept()[-1]
        return self._cache.copy_of(CheckpointRef(uri, newest.files, newest.folders))

    def report(self, metrics: Mapping[str, Any], folder: str | Path | None = None, then_delete: bool = False) -> None:
        """Every rank calls this, and waits for the others. The folder may be changed as soon as it returns."""
        path = Path(os.path.abspath(folder or ""))
        files: Files = {}
        folders = []
        if folder is not None:
            if not os.path.isdir(folder):
                raise FileNotFoundError(
                    f"The checkpoint's folder {folder} does not exist. Report it before it is deleted."
                )
            files = files_in(path)
            folders = empty_folders(path)
        assignment = self._pair_with_other_ranks(metrics, list(files), folders, on_disk=files)
        self._uploader.submit_folder(assignment, path, may_link=then_delete)
        self._end_report(assignment)
        if folder and then_delete:
            shutil.rmtree(folder, ignore_errors=True)

    def report_stored(self, metrics: Mapping[str, Any], stored: StoredCheckpoint, wait_for_copy: bool) -> None:
        """Report a checkpoint that is in storage. Without `wait_for_copy`, it must stay as it is until the commit."""
        assignment = self._pair_with_other_ranks(metrics, [], is_stored=True)
        self._uploader.submit_stored(assignment, stored)
        if wait_for_copy:
            stored.copied.wait()
        self._end_report(assignment)

    def save(self, metrics: Mapping[str, Any], snapshot: Callable[[], LazyFiles], older: Sequence[str] = ()) -> None:
        """Report files that are in memory. `snapshot` is called after the last upload, so it may reuse buffers."""
        with self.stopwatch.measure("saving"):
            self.wait()
            with self.busy("Copying the state", saves=True):
                files = snapshot()
        self.report_with_upload(metrics, list(files), partial(self._uploader.upload_from_memory, files), older)

    def report_with_upload(
        self,
        metrics: Mapping[str, Any],
        names: list[str],
        upload_own: Callable[[Assignment], Manifest],
        older: Sequence[str] = (),
    ) -> None:
        """Report a checkpoint of the files that the ranks' `upload_own` store. `older` metrics are of earlier steps."""
        assignment = self._pair_with_other_ranks(metrics, names, older=older)
        self._uploader.submit(assignment, partial(upload_own, assignment))
        self._end_report(assignment)

    def wait_for_upload(self, timeout: float) -> None:
        self._uploader.wait_at_most(timeout)

    def wait(self) -> None:
        """Wait until all that was reported is committed. Raises if an upload or a commit failed."""
        self._uploader.wait()

    @property
    def is_uploading(self) -> bool:
        return self._uploader.is_uploading

    def busy(self, label: str, total: int = 0, saves: bool = False) -> AbstractContextManager[OnBytes]:
        """Wraps long work, which is not a stall while it calls the function that this yields."""
        return metered(self.context, self.rank_info, label, total, saves)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add rank 0's line to the history without waiting for anything. Values are read later, on another thread."""
        if self.rank_info.rank == 0:
            self.poller.add_line(step, metrics)

    def attach_loop(self, finish: Callable[[], None]) -> None:
        """`finish` is called when the function returns. Rank 0 now polls for requests to save, and sends its logs."""
        self.before_loop()
        if self._finish_loop:
            raise InputError(
                "A training has one Loop. For a second phase, call loop.epochs() again with a higher count."
            )
        self._finish_loop = finish
        if self.rank_info.rank == 0:
            self.poller.start()

    def all_gather(self, key: object, value: T) -> list[T]:
        """Wait until every rank has given its value under this key, and return them all."""
        return self._call(Rendezvous.all_gather, self.rank_info, key, value)

    def warn(self, line: str) -> None:
        """The task's log gets the line once, however many ranks send it."""
        self._call(Progress.warn, line)

    def kept(self) -> list[Checkpoint]:
        self.wait()
        return self._call(Commits.kept, self.rank_info.trial)

    def flush(self) -> None:
        """Let a `Loop` make its last save, and wait until all is committed."""
        if self._finish_loop:
            self._finish_loop()
        self._raise_damage()
        self.poller.send_lines()
        with self.stopwatch.measure("saving"):
            self.wait()

    def finish(self) -> None:
        """Call this when the user's function has returned."""
        self.flush()
        self._call(Returns.function_returned, self.rank_info, self.working_folder.some_new_names())
        spec = self.context.spec
        has_checkpoint = bool(self.started_from or self._uploader.committed_path)
        if not spec.script and spec.keeps_artifacts_at_end(has_checkpoint):
            try:
                self._call(Rendezvous.barrier, self.rank_info, AFTER_RETURN)
            except OtherRankFailedError as error:
                log.debug("This rank uploads no artifacts, as another has failed: %s", error)
                return
            self.artifacts.upload(self.working_folder.artifacts())

    def record_failure(self, error: BaseException) -> Outcome:
        damage = self.starting_point.damage if self.starting_point else None
        outcome = Outcome.of(damage or error, self.rank_info.rank)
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
        with ignoring(Exception):
            self.poller.send_lines()
        if not self.context.spec.script:
            with ignoring(Exception):
                self.keep_artifacts()
        return outcome

    def keep_artifacts(self) -> None:
        """Upload the working folder, if the task keeps artifacts however it ends."""
        if not self.context.spec.keeps_artifacts:
            return
        if self.working_folder.upload_artifacts:
            self.working_folder.upload_artifacts()
        elif not self.context.spec.script:
            self.artifacts.upload(self.working_folder.artifacts())

    def close(self) -> None:
        global _current
        _current = None
        self.poller.close()
        self._uploader.close()
        for node_input in self._inputs:
            node_input.close()
        self._cache.close(keep=self._failed or not self.rank_info.trial)  # another rank may still fail
        self._scratch.close()
        self._job_scratch.release()

    def _join(self, has_joined: bool) -> None:
        location = WorkerLocation(
            node=self.node,
            pid=os.getpid(),
            stacks_file=dump_stacks_on_signal(self._scratch.path / f"stacks-{self.rank_info.rank}"),
            cold_start=os.environ.get(COLD_START_VARIABLE),
            gpus=self._gpus,
            gpu_ids=self._gpu_ids,
            host=socket.gethostname(),
            kubernetes_node=os.environ.get("XTRAIN_KUBERNETES_NODE", ""),
        )
        join = Resume.move if has_joined else Resume.join
        start = self._call(join, self.rank_info, location)
        self.stopwatch.start()
        if self.store.read(entry_key(1)) is None:
            raise InputError(f"A worker's node cannot see {self.store.uri}. Use S3, or mount it on every node.")
        self.starting_point = None
        if start:
            self.starting_point = StartReader(self.context, self.rank_info, start, self._cache, self.stopwatch)
        self._cache.remove_leftovers()

    def _fetch_start(self) -> bool:
        """Returns False if the checkpoint is damaged, and there is another to start from."""
        try:
            if self.starting_point:
                self.starting_point.whole_folder()
        except DamagedCheckpointError as error:
            if not self._call(Resume.falls_back, self.rank_info.trial):
                raise
            log.debug("Falling back to an older checkpoint: %s", error)
            return False
        return True

    def _kind_of_start(self) -> str:
        if self.starting_point is None:
            return "fresh"
        return "warm" if self.is_warm else "resume"

    def _raise_damage(self) -> None:
        if self.starting_point and self.starting_point.damage:
            raise self.starting_point.damage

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
        self.poller.send_lines()
        self._calls += 1
        own = RankReport(
            metrics=plain_metrics(metrics),
            files=names,
            asked_for_checkpoint=self._asked_for_checkpoint,
            empty_folders=folders,
            is_stored=is_stored,
            is_on_disk=bool(on_disk),
            older_metrics=older,
        )
        assignment = self._call(Commits.report, self.rank_info, self._calls, own, self.context.relay)
        self.last_row = assignment.row
        self._paired_at = time.monotonic()
        return self._uploader.add_differing_files(assignment, on_disk or {})

    def _end_report(self, assignment: Assignment) -> None:
        if not self._uploader.is_in_background:
            self.wait()
        if assignment.row.checkpoint:
            self.stopwatch.count("saving", time.monotonic() - self._paired_at)
        self.after_report()
