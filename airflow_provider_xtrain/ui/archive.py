"""A checkpoint as a tar file, streamed from storage and verified on the way."""

import hashlib
import os
import posixpath
import tarfile
import time
from collections.abc import Iterator
from contextlib import closing

from ..checkpoint.ranges import read_file
from ..checkpoint.ref import CheckpointRef
from ..run.errors import DamagedCheckpointError
from ..run.journal.entries import Checkpoint
from ..run.journal.folder import Run
from ..run.values import Json
from .checkpoints import name_of

_END = bytes(2 * tarfile.BLOCKSIZE)


class Archive:
    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.name = name_of(checkpoint)
        self._run = run
        self._time = int(time.time())
        self._require_inside_run(run.uri_of(checkpoint.path))
        self._ref = CheckpointRef.of(run, checkpoint).for_download(run.access)
        self._ref.check_names()
        for name, about in self._ref.files.items():
            self._require_inside_run(f"{self._ref.uri}/{about.get('stored', name)}")

    @property
    def size(self) -> int:
        """The archive's length. A browser that is told it reports a download that was cut short as failed."""
        size = sum(map(len, self._folders_and_links())) + len(_END)
        for name, about in self._ref.files.items():
            size += len(self._header(name, size=about["size"])) + about["size"] + len(_padding(about))
        return size

    def __iter__(self) -> Iterator[bytes]:
        """Raises `DamagedCheckpointError` before the archive's end if a file is missing or was altered."""
        store = self._run.access.open(self._ref.uri)
        for name, about in self._ref.files.items():
            yield self._header(name, size=about["size"])
            checksum = hashlib.sha256()
            with closing(read_file(store, about.get("stored", name), about["size"])) as parts:
                for data in parts:
                    checksum.update(data)
                    yield data
            if checksum.hexdigest() != about.get("sha256", checksum.hexdigest()):
                raise DamagedCheckpointError(f"{self._ref.uri}/{name} was altered: its checksum differs.")
            yield _padding(about)
        yield from self._folders_and_links()
        yield _END

    def _require_inside_run(self, uri: str) -> None:
        """Whoever can write to the run must not be able to make the API server send its other files."""
        is_inside = ".." not in uri.split("/")
        if uri.startswith("/"):
            is_inside = os.path.realpath(uri).startswith(f"{os.path.realpath(self._run.uri)}/")
        if not is_inside:
            raise DamagedCheckpointError(f"{uri} leads out of its run.")

    def _folders_and_links(self) -> Iterator[bytes]:
        for name in self._ref.folders:
            yield self._header(name, tarfile.DIRTYPE)
        for name, target in self._ref.links.items():
            if _stays_inside(name, target):
                yield self._header(name, tarfile.SYMTYPE, target=target)

    def _header(self, name: str, kind: bytes = tarfile.REGTYPE, size: int = 0, target: str = "") -> bytes:
        info = tarfile.TarInfo(f"{self.name}/{name}")
        info.type = kind
        info.size = size
        info.linkname = target
        info.mtime = self._time
        info.mode = 0o644 if kind == tarfile.REGTYPE else 0o755
        return info.tobuf(tarfile.PAX_FORMAT)


def _padding(about: Json) -> bytes:
    return bytes(-about["size"] % tarfile.BLOCKSIZE)


def _stays_inside(link: str, target: str) -> bool:
    """A target with ".." after another part is refused too, as that part may itself be a link."""
    if posixpath.isabs(target) or posixpath.normpath(target) != target.removeprefix("./").rstrip("/"):
        return False
    resolved = posixpath.normpath(posixpath.join(posixpath.dirname(link), target))
    return resolved.split("/")[0] != ".."
