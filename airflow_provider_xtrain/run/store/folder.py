"""A folder that every machine shares."""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..errors import InputError, StorageError
from ..logs import ignoring
from .base import COPY_BUFFER, Source, Store

_DRAFT = ".xtrain-draft-"
_PERMANENT_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOTSUP, errno.ENAMETOOLONG)


class FolderStore(Store):
    def read(self, key: str) -> bytes | None:
        with self._explained(), ignoring(FileNotFoundError):
            return Path(self.uri, key).read_bytes()
        return None

    def write(self, key: str, data: bytes) -> None:
        self.upload(key, lambda: io.BytesIO(data), len(data))

    def create(self, key: str, data: bytes) -> bool:
        with self._explained(), self._draft(key, io.BytesIO(data)) as draft, ignoring(FileExistsError):
            os.link(draft, Path(self.uri, key))  # unlike O_EXCL, a link never shows a half-written file
            _sync(draft.parent)  # a commit must survive a power cut, as older checkpoints are deleted next
            return True
        return False

    def names(self, folder: str = "", after: str = "") -> list[str]:
        with self._explained(), ignoring(FileNotFoundError):
            found = os.listdir(Path(self.uri, folder))
            return sorted(name for name in found if name > after and not name.startswith(_DRAFT))
        return []

    def files(self, folder: str = "") -> dict[str, int]:
        root = Path(self.uri, folder)
        with self._explained():
            paths = (parent / name for parent, _, names in walk(root) for name in names)
            return {
                path.relative_to(root).as_posix(): path.stat().st_size
                for path in sorted(paths)
                if path.is_file() and not path.name.startswith(_DRAFT)
            }

    def versions(self) -> dict[str, tuple[int, str]]:
        names = [""] if os.path.isfile(self.uri) else self.files()
        with self._explained():
            statuses = {name: Path(self.uri, name).stat() for name in names}
        return {name: (status.st_size, str(status.st_mtime_ns)) for name, status in statuses.items()}

    def copy(self, source: str, key: str, size: int) -> None:
        target = Path(self.uri, key)
        with self._explained():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            os.link(Path(self.uri, source), target)  # stored files are replaced, and never written in place

    def delete(self, folder: str) -> None:
        with self._explained():
            while Path(self.uri, folder).exists():
                with ignoring(FileNotFoundError):  # another process is deleting it too
                    shutil.rmtree(Path(self.uri, folder))

    def delete_file(self, key: str) -> None:
        with self._explained():
            Path(self.uri, key).unlink(missing_ok=True)

    def remove_empty_folders(self, levels: int) -> None:
        for folder in [Path(self.uri), *Path(self.uri).parents][:levels]:
            with ignoring(OSError):
                folder.rmdir()

    def upload(self, key: str, source: Source, size: int) -> None:
        with self._explained(), source() as stream, self._draft(key, stream) as draft:
            draft.replace(Path(self.uri, key))

    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, int] | None:
        with self._explained(), ignoring(FileNotFoundError), Path(self.uri, key).open("rb") as file:
            file.seek(start)
            return file.read(stop - start), os.fstat(file.fileno()).st_size
        return None

    @contextmanager
    def _draft(self, key: str, stream: IO[bytes]) -> Iterator[Path]:
        """Write the bytes to a temporary file in the key's folder, and sync it to disk."""
        draft = Path(self.uri, key).with_name(_DRAFT + uuid.uuid4().hex)
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                shutil.copyfileobj(stream, file, COPY_BUFFER)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _PERMANENT_ERRNOS:
                raise InputError(
                    f"Cannot use the folder {self.uri}: {error}. It must be writable by Airflow and by the cluster, "
                    "on a filesystem with hard links."
                ) from error
            raise StorageError(f"Cannot use the folder {self.uri}: {error}") from error


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walk as `os.walk` does, following links, except those that lead back to a folder that is being walked."""
    ancestors_of = {str(root): {root.resolve()}}
    for parent, folders, names in os.walk(root, onerror=_raise_unless_absent, followlinks=True):
        ancestors = ancestors_of.pop(parent)
        for name in list(folders):
            real_path = Path(parent, name).resolve()
            if real_path in ancestors:
                folders.remove(name)
            else:
                ancestors_of[os.path.join(parent, name)] = ancestors | {real_path}
        yield Path(parent), folders, names


def _raise_unless_absent(error: OSError) -> None:
    """Keep `os.walk` from skipping a folder that it cannot read, whose files a checkpoint would then lack."""
    if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
        raise error


def _sync(folder: Path) -> None:
    with ignoring(OSError):  # some filesystems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
