"""Gets a rank's share of each reported checkpoint into the run and committed, in order, on a background thread."""

import shutil
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import (
    Files,
    LazyFiles,
    files_named,
    hash_in_storage,
    make_files,
    total_size,
    unchanged,
    upload,
)
from ...run.errors import StorageError, XTrainError
from ...run.journal.entries import Manifest
from ...run.store import Source
from ..common.process import ACCESS
from ..coordinator.commits import Commits
from ..coordinator.messages import Assignment, RankInfo
from ..coordinator.rendezvous import Rendezvous
from .context import AttemptContext
from .meter import metered
from .node_cache import NodeCache
from .rank_files import own_versions_prefix
from .staging import stage
from .stored import StoredFolder


@dataclass
class StoredCheckpoint:
    """One that the user's code puts in storage itself."""

    locate: Callable[[], StoredFolder]
    """It may run the user's upload first."""

    stage: Callable[[Path, OnBytes], None] | None = None
    """Called before `report()` returns, with a scratch folder that lasts until the files are in the run."""

    copied: threading.Event = field(default_factory=threading.Event)
    """Set once no rank reads the user's folder any more."""


class Uploader:
    def __init__(self, context: AttemptContext, rank_info: RankInfo, cache: NodeCache) -> None:
        self.committed_path: str | None = None
        self.pending: deque[Future[None]] = deque()
        self._context, self._rank_info, self._cache = context, rank_info, cache
        self._call = context.coordinator.call
        self._store = ACCESS.open(context.run_uri)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="xtrain-upload")

    def stage(self, assignment: Assignment, folder: Path, may_link: bool) -> Callable[[], Manifest]:
        """Copy this rank's files to the node's cache now. Returns their upload from there."""
        staged: dict[str, tuple[Source, int]] = {}
        for prefix, names in self._names_by_prefix(assignment.files, assignment.own_versions).items():
            files, cached = files_named(folder, names), self._cache.folder_for(self._uri(assignment))
            with unchanged(folder, files), self._metered("Staging", assignment, total_size(files)) as on_bytes:
                stage(folder, files, cached / prefix, may_link, on_bytes)
            staged |= files_named(cached, [prefix + name for name in names])
        # Ranks may share a folder, so none may go on and delete it before all have copied their files.
        self._call(Rendezvous.barrier, self._rank_info, ("staged", assignment.call))
        return lambda: self._upload(assignment, staged)

    def stage_stored(self, assignment: Assignment, stored: StoredCheckpoint) -> None:
        if stored.stage:
            with self._metered("Staging", assignment, 0) as on_bytes:
                stored.stage(self._staging_for_stored(assignment), on_bytes)

    def upload_folder(self, assignment: Assignment, folder: Path) -> Manifest:
        with unchanged(folder, [*assignment.files, *assignment.own_versions]):
            files: dict[str, tuple[Source, int]] = {}
            for prefix, names in self._names_by_prefix(assignment.files, assignment.own_versions).items():
                files |= {prefix + name: file for name, file in files_named(folder, names).items()}
            return self._upload(assignment, self._cache.keeping(self._uri(assignment), files))

    def upload_from_memory(self, assignment: Assignment, files: LazyFiles) -> Manifest:
        made = make_files({name: files[name] for name in assignment.files})
        return self._upload(assignment, self._cache.keeping(self._uri(assignment), made))

    def submit(
        self, assignment: Assignment, upload_own: Callable[[], Manifest] = dict, stored: StoredCheckpoint | None = None
    ) -> None:
        """Every rank calls this for every report, as the commit and the relay wait for all."""

        def send() -> None:
            try:
                if assignment.row.checkpoint:
                    self._commit(assignment, upload_own, stored)
            finally:
                if stored:
                    stored.copied.set()
            if self._context.relay:
                self._call(Rendezvous.relay_report, self._rank_info, assignment.call)

        if assignment.row.checkpoint or self._context.relay:
            self.pending.append(self._thread.submit(send))

    def wait(self, only_finished: bool = False) -> None:
        """Raises if an upload or a commit failed."""
        while self.pending and (not only_finished or self.pending[0].done()):
            self.pending.popleft().result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _commit(
        self, assignment: Assignment, upload_own: Callable[[], Manifest], stored: StoredCheckpoint | None
    ) -> None:
        uploaded: Manifest | XTrainError
        try:
            uploaded = upload_own() | (self._copy_stored(assignment, stored) if assignment.has_stored_files else {})
        except Exception as error:  # sent on, because the other ranks wait for this one in the commit
            kind = type(error) if isinstance(error, XTrainError) else StorageError
            uploaded = kind(f"Rank {self._rank_info.rank}: {error}")
        self.committed_path = self._call(Commits.finish_upload, self._rank_info, assignment.call, uploaded)
        self._cache.committed(self._uri(assignment))

    def _copy_stored(self, assignment: Assignment, stored: StoredCheckpoint | None) -> Manifest:
        """Ranks often write to one folder, so it is listed only after all have written."""
        path = assignment.row.checkpoint or ""
        with self._metered("Storing", assignment, 0):
            source = stored.locate() if stored else None
            self._call(Commits.wait_for_ranks, self._rank_info, assignment.call, "written")
        listing, folders = source.scan() if source else ({}, [])
        assigned = self._call(Commits.assign_stored_files, self._rank_info, assignment.call, listing, folders)
        by_prefix = self._names_by_prefix(*assigned)
        own = {prefix + name: listing[name] for prefix, names in by_prefix.items() for name in names}
        with self._metered("Copying", assignment, sum(size for size, _ in own.values())) as on_bytes:
            hashed: Manifest = {}
            for prefix, names in by_prefix.items():
                assert source is not None
                target, files = f"{path}/{prefix}".rstrip("/"), {name: listing[name] for name in names}
                copied = source.copy_to(self._store, target, files, on_bytes)
                hashed |= {prefix + name: about for name, about in copied.items()}
            self._call(Commits.wait_for_ranks, self._rank_info, assignment.call, "copied")
            if stored:
                shutil.rmtree(self._staging_for_stored(assignment), ignore_errors=True)
                stored.copied.set()
            sizes = {name: size for name, (size, _) in own.items() if name not in hashed}
            return hashed | hash_in_storage(self._store, path, sizes, on_bytes)

    def _names_by_prefix(self, files: list[str], own_versions: list[str]) -> dict[str, list[str]]:
        by_prefix = {"": files, own_versions_prefix(self._rank_info.rank): own_versions}
        return {prefix: names for prefix, names in by_prefix.items() if names}

    def _upload(self, assignment: Assignment, files: Files) -> Manifest:
        with self._metered("Uploading", assignment, total_size(files)) as on_bytes:
            return upload(self._store, assignment.row.checkpoint or "", files, on_bytes)

    def _metered(self, verb: str, assignment: Assignment, total: int) -> AbstractContextManager[OnBytes]:
        label = f"{verb} the checkpoint of step {assignment.row.step}"
        return metered(self._context, self._rank_info, label, total, saves=True)

    def _staging_for_stored(self, assignment: Assignment) -> Path:
        return self._cache.folder_for(self._uri(assignment)).with_name(f"staged-{self._rank_info.rank}")

    def _uri(self, assignment: Assignment) -> str:
        return f"{self._context.run_uri}/{assignment.row.checkpoint}"
