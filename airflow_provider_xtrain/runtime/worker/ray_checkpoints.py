"""Translates between Ray's `Checkpoint` objects and the worker's session."""

import copy
import os
import shutil
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow.fs

from ...checkpoint.reader import CheckpointReader
from ...checkpoint.ref import CheckpointRef
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import empty_folders, files_in
from ...run.errors import FileChangedError, StorageError, XTrainError
from ...run.failures.causes import classify
from ..common.process import ACCESS
from .session import WorkerSession
from .staging import stage
from .stored import StoredFolder
from .uploader import StoredCheckpoint

UploadFunction = Callable[[Any, str], Any]


def latest_checkpoint(session: WorkerSession, kind: type) -> Any:
    """Returns what `get_checkpoint()` does. `kind` is Ray Train's or Ray Tune's `Checkpoint`."""
    uri = session.committed_uri()
    if uri:
        return kind(uri)
    reader = session.start_reader()
    if reader is None:
        return None
    return _lazy(kind)(reader)


@cache
def _lazy(kind: type) -> type:
    class StartCheckpoint(kind):  # type: ignore[misc]
        """A local checkpoint, whose files are fetched when its `path` is first read."""

        def __init__(self, reader: CheckpointReader) -> None:
            super().__init__(reader.folder, pyarrow.fs.LocalFileSystem())
            self.reader = reader

        @property
        def path(self) -> str:
            self.reader.whole_folder()
            return self._folder

        @path.setter
        def path(self, folder: str) -> None:
            self._folder = folder

        def __repr__(self) -> str:
            return f"Checkpoint(filesystem=local, path={self._folder})"

        def __reduce__(self) -> Any:
            return kind, (self.path, self.filesystem)

    return StartCheckpoint


class CheckpointReporter:
    """`storage` is the local folder that Ray's `get_storage()` names."""

    def __init__(self, session: WorkerSession, storage: Path | None = None) -> None:
        self._session = session
        self._storage = storage
        self._to_delete: list[Path] = []
        """Folders of the last report. The user's code may use them again, so they stay until it reports others."""

    def report(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Any,
        name: str | None = None,
        then_delete: bool = False,
        upload: UploadFunction | None = None,
        is_async: bool = False,
    ) -> None:
        if checkpoint is None:
            self._session.report(metrics)
            return
        name = name or f"checkpoint_{uuid.uuid4().hex}"
        uploaded = checkpoint
        if upload and is_async:
            background = _BackgroundUpload(upload, checkpoint, name)
            stored = StoredCheckpoint(background.run)
            if _is_local(checkpoint) and not self._is_in_storage(checkpoint):
                stored.stage = background.copy_folder
            self._session.report_stored(metrics, stored, wait_for_copy=False)
        else:
            if upload:
                uploaded = _upload(upload, checkpoint, name)
            if _is_local(uploaded):
                self._session.report(metrics, uploaded.path, then_delete and _may_delete(uploaded))
            else:
                stored = StoredCheckpoint(lambda: StoredFolder(uploaded.filesystem, uploaded.path))
                self._session.report_stored(metrics, stored, wait_for_copy=not is_async)
        temporary = []
        for reported in (checkpoint, uploaded):
            if self._is_in_storage(reported) or (then_delete and _may_delete(reported)):
                temporary.append(Path(reported.path))
        self.delete_earlier(temporary)

    def delete_earlier(self, now: Sequence[Path] = ()) -> None:
        """Call this once the earlier report is committed."""
        for old in self._to_delete:
            if not any(new.is_relative_to(old) or old.is_relative_to(new) for new in now):
                shutil.rmtree(old, ignore_errors=True)
        self._to_delete = [path for path in now if path.exists()]

    def _is_in_storage(self, checkpoint: Any) -> bool:
        return _is_local(checkpoint) and self._storage in Path(checkpoint.path).parents


class _BackgroundUpload:
    """A `checkpoint_upload_fn` in `ASYNC` mode."""

    def __init__(self, upload: UploadFunction, checkpoint: Any, name: str) -> None:
        self._upload = upload
        self._reported = checkpoint
        self._name = name
        self._copy: Any = None
        self._names: set[str] = set()

    def copy_folder(self, target: Path, on_bytes: OnBytes) -> None:
        """With this copy, the user's code may overwrite or delete its folder as soon as `report()` returns."""
        folder = Path(self._reported.path)
        names = {name: name for name in files_in(folder)}
        if names:
            stage(folder, names, target, may_link=False, on_bytes=on_bytes)
            for name in empty_folders(folder):
                (target / name).mkdir(parents=True, exist_ok=True)
            self._names = set(names)
            self._copy = copy.copy(self._reported)
            self._copy.path = str(target)

    def run(self) -> StoredFolder:
        try:
            uploaded = _upload(self._upload, self._copy or self._reported, self._name)
        except Exception as error:  # it goes to all ranks, so it becomes text
            kind = StorageError if classify(error).cause == "storage" else XTrainError
            raise kind(f"checkpoint_upload_fn raised {error!r}.\n{traceback.format_exc()}") from None
        added = self._files_added_since_the_copy()
        if added:
            if uploaded.path != self._copy.path:
                raise FileChangedError.of(Path(self._reported.path, min(added)))
            uploaded = self._reported  # the function only waited for an asynchronous save to end
        return StoredFolder(uploaded.filesystem, uploaded.path)

    def _files_added_since_the_copy(self) -> set[str]:
        if not self._copy:
            return set()
        return files_in(self._reported.path).keys() - self._names


def _is_local(checkpoint: Any) -> bool:
    return isinstance(checkpoint.filesystem, pyarrow.fs.LocalFileSystem)


def _may_delete(checkpoint: Any) -> bool:
    return _is_local(checkpoint) and not Path.cwd().is_relative_to(Path(checkpoint.path).resolve())


def _upload(upload: UploadFunction, checkpoint: Any, name: str) -> Any:
    uploaded = upload(checkpoint, name)
    if not hasattr(uploaded, "filesystem"):
        raise TypeError(f"checkpoint_upload_fn must return a ray.train.Checkpoint, not a {type(uploaded).__name__}.")
    return uploaded


def stored_checkpoint(kind: type, ref: CheckpointRef) -> Any:
    """Returns a committed checkpoint, for a `Result`. `kind` is Ray Train's or Ray Tune's `Checkpoint`."""
    return _verified(kind)(ref)


@cache
def _verified(kind: type) -> type:
    class VerifiedCheckpoint(kind):  # type: ignore[misc]
        """Its files are checked against their commit as they are fetched."""

        def __init__(self, ref: CheckpointRef) -> None:
            super().__init__(ref.uri)
            self._ref = ref

        def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
            folder = Path(path or tempfile.mkdtemp(prefix="checkpoint-")).expanduser()
            self._ref.download(ACCESS, folder)
            return str(folder)

        @contextmanager
        def as_directory(self) -> Iterator[str]:
            if _is_local(self):  # as in Ray, whose users may keep the path
                self._ref.download(ACCESS, None)
                yield self.path
                return
            with tempfile.TemporaryDirectory(prefix="checkpoint-") as folder:
                yield self.to_directory(folder)

        def __reduce__(self) -> Any:
            return stored_checkpoint, (kind, self._ref)

    return VerifiedCheckpoint
