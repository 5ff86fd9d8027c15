"""Any fsspec filesystem that can create a file only if it is absent."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError, StorageError, XTrainError
from ..logs import ignoring
from .base import COPY_BUFFER, Source, Store


class FsspecStore(Store):
    def __init__(self, uri: str) -> None:
        super().__init__(uri)
        try:
            import fsspec

            # Cached listings would hide what other machines wrote.
            self._fs, root = fsspec.core.url_to_fs(uri, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"Cannot open {uri}: {error}. Correct the scheme, or install its fsspec package for Airflow "
                "and on the cluster."
            ) from error
        self._root: str = root.rstrip("/")

    def read(self, key: str) -> bytes | None:
        with self._explained(), ignoring(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(key)))
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._explained():
            self._fs.pipe_file(self._prepared(key), data)

    def create(self, key: str, data: bytes) -> bool:
        # Not pipe_file(mode="create"): fsspec's default for that looks first and writes after, which is a race.
        with self._explained(), ignoring(FileExistsError):
            path = self._prepared(key)
            try:
                with self._fs.open(path, "xb") as file:
                    file.write(data)
            except (NotImplementedError, ValueError) as error:
                raise InputError(
                    f"The filesystem of {self.uri} has no create-if-absent (mode 'xb'): {error}. "
                    "A stale job could then damage a run. Use S3 or a shared folder."
                ) from error
            return True
        return False

    def names(self, folder: str = "", after: str = "") -> list[str]:
        with self._explained(), ignoring(FileNotFoundError):
            paths = (path.rstrip("/") for path in self._fs.ls(self._path(folder), detail=False))
            found = (path.rpartition("/")[2] for path in paths if path != self._path(folder))
            return sorted(name for name in found if name > after)
        return []

    def files(self, folder: str = "") -> dict[str, int]:
        prefix = self._path(folder) + "/"
        with self._explained():
            found = self._fs.find(self._path(folder), detail=True)
        return {path[len(prefix) :]: info["size"] for path, info in found.items() if path.startswith(prefix)}

    def versions(self) -> dict[str, tuple[int, str]]:
        with self._explained():
            found = self._fs.find(self._root, detail=True)
            return {path[len(self._root) + 1 :]: (info["size"], self._fs.ukey(path)) for path, info in found.items()}

    def copy(self, source: str, key: str, size: int) -> None:
        with self._explained():
            self._fs.cp_file(self._path(source), self._prepared(key))

    def delete(self, folder: str) -> None:
        with self._explained(), ignoring(FileNotFoundError):
            self._fs.rm(self._path(folder), recursive=True)

    def delete_file(self, key: str) -> None:
        with self._explained(), ignoring(FileNotFoundError):
            self._fs.rm_file(self._path(key))

    def upload(self, key: str, source: Source, size: int) -> None:
        with self._explained(), source() as stream, self._fs.open(self._prepared(key), "wb") as file:
            shutil.copyfileobj(stream, file, COPY_BUFFER)

    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, int] | None:
        with self._explained(), ignoring(FileNotFoundError):
            path = self._path(key)
            size = self._fs.size(path)
            stop = min(stop, size)
            if start >= stop:
                return b"", size
            return bytes(self._fs.cat_file(path, start=start, end=stop)), size
        return None

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _prepared(self, key: str) -> str:
        """The key's path, after making its folder."""
        self._fs.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        return self._path(key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except XTrainError:
            raise
        except Exception as error:  # each filesystem has errors of its own
            raise StorageError(f"Cannot use {self.uri}: {type(error).__name__}: {error}") from error
