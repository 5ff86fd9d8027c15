"""Between Ray's `Checkpoint` objects and the worker's session."""

import os
import shutil
import traceback
import uuid
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow.fs

from ...checkpoint.reader import CheckpointReader
from ...run.errors import StorageError, XTrainError
from ...run.failures import classify
from .session import WorkerSession
from .stored import StoredFolder
from .uploader import StoredCheckpoint

UploadFunction = Callable[[Any, str], Any]


def latest_checkpoint(session: WorkerSession, kind: type) -> Any:
    """What `get_checkpoint()` returns. `kind` is Ray Train's or Ray Tune's `Checkpoint`."""
    if uri := session.committed_uri():
        return kind(uri)
    return _lazy(kind)(reader) if (reader := session.start_reader()) else None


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
    """`storage` is the local folder that Ray's `get_storage()` names. It keeps only the last checkpoint reported."""

    def __init__(self, session: WorkerSession, storage: Path | None = None) -> None:
        self._session = session
        self._storage = storage
        self._last_in_storage: Path | None = None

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
            return self._session.report(metrics)
        name, uploaded = name or f"checkpoint_{uuid.uuid4().hex}", checkpoint

        def locate() -> StoredFolder:
            nonlocal uploaded
            if upload and is_async:
                uploaded = _upload_in_background(upload, checkpoint, name)
            return StoredFolder(uploaded.filesystem, uploaded.path)

        def clean_up() -> None:
            if then_delete and _may_delete(checkpoint):
                shutil.rmtree(checkpoint.path, ignore_errors=True)
            self._replace_last_in_storage(uploaded)

        if upload and not is_async:
            uploaded = _upload(upload, checkpoint, name)
        if (upload and is_async) or not _is_local(uploaded):
            return self._session.report_stored(metrics, StoredCheckpoint(locate, clean_up), wait_for_copy=not is_async)
        self._session.report(metrics, uploaded.path, then_delete and _may_delete(uploaded))
        return clean_up()

    def _replace_last_in_storage(self, checkpoint: Any) -> None:
        if self._storage and _is_local(checkpoint) and self._storage in (new := Path(checkpoint.path)).parents:
            old, self._last_in_storage = self._last_in_storage, new
            if old and not (new.is_relative_to(old) or old.is_relative_to(new)):
                shutil.rmtree(old, ignore_errors=True)


def _is_local(checkpoint: Any) -> bool:
    return isinstance(checkpoint.filesystem, pyarrow.fs.LocalFileSystem)


def _may_delete(checkpoint: Any) -> bool:
    return _is_local(checkpoint) and not os.getcwd().startswith(os.path.abspath(checkpoint.path))


def _upload(upload: UploadFunction, checkpoint: Any, name: str) -> Any:
    if not hasattr(uploaded := upload(checkpoint, name), "filesystem"):
        raise TypeError(f"checkpoint_upload_fn must return a ray.train.Checkpoint, not a {type(uploaded).__name__}.")
    return uploaded


def _upload_in_background(upload: UploadFunction, checkpoint: Any, name: str) -> Any:
    """Its error goes to all ranks, so it becomes text."""
    try:
        return _upload(upload, checkpoint, name)
    except Exception as error:
        kind = StorageError if classify(error).cause == "storage" else XTrainError
        raise kind(f"checkpoint_upload_fn raised {error!r}.\n{traceback.format_exc()}") from None
