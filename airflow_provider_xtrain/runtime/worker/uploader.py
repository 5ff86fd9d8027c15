"""Gets a rank's share of each reported checkpoint into the run and committed, in order, on a background thread."""

import shutil
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, LazyFiles, hash_in_storage, total_size, unchanged, upload
from ...run.errors import StorageError, XTrainError
from ...run.journal.entries import Manifest
from ..common.process import ACCESS
from ..coordinator.commits import Commits
from ..coordinator.messages import Assignment, RankInfo
from ..coordinator.rendezvous import Rendezvous
from .context import AttemptContext
from .meter import metered
from .node_cache import NodeCache
from .staging import checksum, renamed_files, stage
from .stored import StoredFolder

Upload = Callable[[], Manifest]
"""Uploads one rank's files of a checkpoint, and returns their checksums."""


@dataclass
class StoredCheckpoint:
    """A checkpoint that the user's code puts in storage itself."""

    locate: Callable[[], StoredFolder]
    """This may run the user's upload first."""

    stage: Callable[[Path, OnBytes], None] | None = None
    """This is called before `report()` returns, with a scratch folder that lasts until the files are in the run."""

    copied: threading.Event = field(default_factory=threading.Event)
    """This is set once no rank reads the user's folder any more."""


class Uploader:
    def __init__(self, context: AttemptContext, rank_info: RankInfo, cache: NodeCache) -> None:
        self.committed_path: str | None = None
        self.is_in_background = context.spec.background_upload and not rank_info.trial
        """A trial waits for each commit, as Tune may see only committed results."""
        self._context = context
        self._rank_info = rank_info
        self._cache = cache
        self._call = context.coordinator.call
        self._store = ACCESS.open(context.run_uri)
        self._pending: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="xtrain-upload")

    def add_differing_files(self, assignment: Assignment, on_disk: Files) -> Assignment:
        """Every rank calls this. It also gets its files that differ from a lower rank's of the same name."""
        if assignment.to_compare is None:
            return assignment
        shared = {name: on_disk[name] for name in assignment.to_compare}
        label = "Comparing the ranks' files"
        with metered(self._context, self._rank_info, label, total_size(shared), saves=True) as on_bytes:
            checksums = {name: checksum(source, on_bytes) for name, (source, _) in shared.items()}
        differing = self._call(Commits.compare_files, self._rank_info, assignment.call, checksums)
        return replace(assignment, files=assignment.files | differing)

    def submit_folder(self, assignment: Assignment, folder: Path, may_link: bool) -> None:
        """For an upload in the background, this first copies the files to the node's cache."""
        upload_own = partial(self._upload_in_place, assignment, folder)
        if assignment.files and self.is_in_background:
            size = total_size(renamed_files(folder, assignment.files))
            cached = self._cache.folder_for(self._uri(assignment))
            with unchanged(folder, assignment.files.values()), self._metered("Staging", assignment, size) as on_bytes:
                staged = stage(folder, assignment.files, cached, may_link, on_bytes)
            upload_own = partial(self._upload, assignment, staged)
        self._wait_until_all_have_staged(assignment)
        self.submit(assignment, upload_own)

    def submit_stored(self, assignment: Assignment, stored: StoredCheckpoint) -> None:
        if stored.stage:
            with self._metered("Staging", assignment, 0) as on_bytes:
                stored.stage(self._staging_for_stored(assignment), on_bytes)
        self._wait_until_all_have_staged(assignment)
        self.submit(assignment, dict, stored)  # it has no files on its node to upload

    def upload_from_memory(self, files: LazyFiles, assignment: Assignment) -> Manifest:
        made = {name: files[name]() for name in assignment.files}
        return self._upload(assignment, self._cache.keeping(self._uri(assignment), made))

    def submit(self, assignment: Assignment, upload_own: Upload, stored: StoredCheckpoint | None = None) -> None:
        """Every rank calls this for every report, as the commit and the relay wait for all."""

        def send() -> None:
            try:
                if assignment.row.checkpoint:
                    self._commit(assignment, upload_own, stored)
            finally:
                if stored:
                    stored.copied.set()
            if self._context.relay:
                self._call(Commits.relay_report, self._rank_info, assignment.call)

        if assignment.row.checkpoint or self._context.relay:
            self._pending.append(self._thread.submit(send))

    def add_failure(self, error: Exception) -> None:
        """Have the next wait raise an error of another thread."""
        failed: Future[None] = Future()
        failed.set_exception(error)
        self._pending.append(failed)

    @property
    def is_uploading(self) -> bool:
        return any(not future.done() for future in self._pending.copy())

    def wait(self, only_finished: bool = False) -> None:
        """Raises if an upload or a commit failed."""
        while self._pending and (not only_finished or self._pending[0].done()):
            self._pending.popleft().result()

    def wait_at_most(self, timeout: float) -> None:
        """Any thread may call this. A failure that it raises is raised again by `wait`."""
        wait(self._pending.copy(), timeout)
        for future in self._pending.copy():
            if future.done():
                future.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _wait_until_all_have_staged(self, assignment: Assignment) -> None:
        """Ranks may share a folder, so none may go on and delete it before all have copied their files."""
        if assignment.row.checkpoint and self.is_in_background:
            self._call(Rendezvous.barrier, self._rank_info, ("staged", assignment.call))

    def _commit(self, assignment: Assignment, upload_own: Upload, stored: StoredCheckpoint | None) -> None:
        uploaded: Manifest | XTrainError
        try:
            uploaded = upload_own()
            if assignment.has_stored_files:
                uploaded |= self._copy_stored(assignment, stored)
        except Exception as error:  # it is sent on, because the other ranks wait for this one in the commit
            kind = type(error) if isinstance(error, XTrainError) else StorageError
            uploaded = kind(f"Rank {self._rank_info.rank}: {error}")
        self.committed_path = self._call(Commits.finish_upload, self._rank_info, assignment.call, uploaded)
        self._cache.committed(self._uri(assignment))

    def _upload_in_place(self, assignment: Assignment, folder: Path) -> Manifest:
        with unchanged(folder, assignment.files.values()):
            files = renamed_files(folder, assignment.files)
            return self._upload(assignment, self._cache.keeping(self._uri(assignment), files))

    def _upload(self, assignment: Assignment, files: Files) -> Manifest:
        with self._metered("Uploading", assignment, total_size(files)) as on_bytes:
            return upload(self._store, assignment.row.checkpoint or "", files, on_bytes)

    def _copy_stored(self, assignment: Assignment, stored: StoredCheckpoint | None) -> Manifest:
        """Ranks often write to one folder, so it is listed only after all have written."""
        path = assignment.row.checkpoint or ""
        with self._metered("Storing", assignment, 0):
            source = stored.locate() if stored else None
            self._call(Rendezvous.barrier, self._rank_info, ("written", assignment.call))
        listing, folders = source.scan() if source else ({}, [])
        names = self._call(Commits.assign_stored_files, self._rank_info, assignment.call, listing, folders)
        sizes = {stored_name: listing[name].size for stored_name, name in names.items()}
        with self._metered("Copying", assignment, sum(sizes.values())) as on_bytes:
            hashed: Manifest = {}
            if source and names:
                hashed = source.copy_to(self._store, path, names, listing, on_bytes)
            self._call(Rendezvous.barrier, self._rank_info, ("copied", assignment.call))
            if stored:
                shutil.rmtree(self._staging_for_stored(assignment), ignore_errors=True)
                stored.copied.set()
            not_hashed = {name: size for name, size in sizes.items() if name not in hashed}
            return hashed | hash_in_storage(self._store, path, not_hashed, on_bytes)

    def _metered(self, verb: str, assignment: Assignment, total: int) -> AbstractContextManager[OnBytes]:
        label = f"{verb} the checkpoint of step {assignment.row.step}"
        return metered(self._context, self._rank_info, label, total, saves=True)

    def _staging_for_stored(self, assignment: Assignment) -> Path:
        return self._cache.folder_for(self._uri(assignment)).with_name(f"staged-{self._rank_info.rank}")

    def _uri(self, assignment: Assignment) -> str:
        return f"{self._context.run_uri}/{assignment.row.checkpoint}"
