"""A local copy of a checkpoint in storage. It verifies what the disk already has, and fetches only the rest."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path

from ..run.errors import DamagedCheckpointError, StorageError
from ..run.journal.folder import block_hashes_path
from ..run.logs import ignoring
from ..run.store import Access
from ..run.store.base import COPY_BUFFER
from ..run.store.parts import PART, in_parallel
from .disk import MOVE_SCRATCH, require_space
from .hashes import DIGEST_SIZE, block_digest
from .ranges import Range, blocks_of, download_file, parts_of, read_range
from .reader import CheckpointReader, Wanted
from .ref import CheckpointRef
from .transfer import OnBytes, for_each_file, ignore_progress


class LocalCopy(CheckpointReader):
    """Processes that share `folder` and `marks` fetch and verify each byte once between them.

    `marks` is a folder that records what has been verified. With a new one, everything is verified again.
    """

    def __init__(self, ref: CheckpointRef, access: Access, folder: Path, marks: Path) -> None:
        ref.check_names()
        super().__init__(folder, {name: about["size"] for name, about in ref.files.items()})
        self.ref = ref
        self._access = access
        self._store = access.open(ref.uri)
        self._marks = marks
        self._block_digests = cache(self._read_block_digests)

    def size_of(self, wanted: Wanted) -> int:
        return sum(self._size_of(name, ranges) for name, ranges in wanted.items())

    def fetch(self, wanted: Wanted, on_bytes: OnBytes = ignore_progress) -> None:
        try:
            self._prepare_folder()
            needed = (self._size_of(name, ranges) - _allocated(self.folder / name) for name, ranges in wanted.items())
            require_space(self.folder, sum(max(size, 0) for size in needed))
            for_each_file(lambda name: self._fetch_file(name, wanted[name], on_bytes), wanted)
        except OSError as error:
            raise StorageError(f"Could not write the checkpoint to {self.folder}: {error}. {MOVE_SCRATCH}") from error

    def _size_of(self, name: str, ranges: Sequence[Range]) -> int:
        if "blocks" not in self.ref.files[name]:
            return self.sizes[name]
        return min(sum(stop - start for start, stop in ranges), self.sizes[name])

    def _prepare_folder(self) -> None:
        """Remove what training code left in it before a restart, and make the checkpoint's empty folders."""
        with self._marks_of("") as marks:
            if marks:
                return
            names = [*self.sizes, *self.ref.folders]
            folders = {self.folder / parent for name in names for parent in Path(name).parents}
            folders |= {self.folder / name for name in ("", *self.ref.folders)}
            for folder in sorted(folders):  # parents first
                folder.mkdir(parents=True, exist_ok=True)
                for path in folder.iterdir():
                    if path.is_dir() and not path.is_symlink():
                        if path not in folders:
                            shutil.rmtree(path)
                    elif path.is_symlink() or path.relative_to(self.folder).as_posix() not in self.sizes:
                        path.unlink()
            marks.append(1)

    def _fetch_file(self, name: str, ranges: Sequence[Range], on_bytes: OnBytes) -> None:
        with self._marks_of(name) as marks:
            if marks and all(marks):
                return
            digests = self._block_digests(name)
            if digests:
                self._fetch_blocks(name, ranges, digests, marks, on_bytes)
                return
            if not self._has_whole(name, on_bytes):
                download_file(self._store, name, self.ref.files[name], self.folder / name, on_bytes)
            marks[:] = b"\1"

    def _has_whole(self, name: str, on_bytes: OnBytes) -> bool:
        expected = self.ref.files[name]
        checksum = hashlib.sha256()
        with ignoring(FileNotFoundError), (self.folder / name).open("rb") as file:
            if "sha256" in expected and os.fstat(file.fileno()).st_size == expected["size"]:
                for data in iter(partial(file.read, COPY_BUFFER), b""):
                    checksum.update(data)
                    on_bytes(len(data))
                return bool(checksum.hexdigest() == expected["sha256"])
        return False

    def _fetch_blocks(
        self, name: str, ranges: Sequence[Range], digests: bytes, marks: bytearray, on_bytes: OnBytes
    ) -> None:
        size = self.sizes[name]
        block = self.ref.files[name]["blocks"]["size"]
        path = self.folder / name
        count = len(digests) // DIGEST_SIZE
        may_have_some = _allocated(path) > 0
        marks.extend(bytes(count - len(marks)))

        def wrong_blocks(start: int, data: bytes) -> list[int]:
            wrong = []
            for offset in range(0, len(data), block):
                number = (start + offset) // block
                expected = digests[number * DIGEST_SIZE : (number + 1) * DIGEST_SIZE]
                if block_digest(memoryview(data)[offset : offset + block]) != expected:
                    wrong.append(number)
            return wrong

        def fill(part: Range) -> int:
            numbers = blocks_of([part], block)
            if may_have_some:
                missing = wrong_blocks(part[0], os.pread(file.fileno(), part[1] - part[0], part[0]))
            else:
                missing = numbers
            for start, stop in parts_of(missing, block, size):
                data = read_range(self._store, name, size, (start, stop))
                if len(data) != stop - start or wrong_blocks(start, data):
                    raise DamagedCheckpointError(f"{self.ref.uri}/{name} was altered: its checksum differs.")
                if os.pwrite(file.fileno(), data, start) != len(data):
                    raise OSError("the disk is full")
            marks[numbers[0] : numbers[-1] + 1] = b"\1" * len(numbers)
            return part[1] - part[0]

        unverified = [number for number in blocks_of(ranges, block) if number < count and not marks[number]]
        path.touch()
        with path.open("r+b") as file:
            file.truncate(size)
            with closing(in_parallel(fill, parts_of(unverified, block, size), PART)) as filled:
                for amount in filled:
                    on_bytes(amount)

    def _read_block_digests(self, name: str) -> bytes | None:
        """A file's block digests. If it has none, or they are damaged, this is None and it is verified as a whole."""
        blocks = self.ref.files[name].get("blocks")
        folder = block_hashes_path(self.ref.uri)
        if not blocks or not folder:
            return None
        digests = self._access.open(folder).read(name)
        if not digests or hashlib.sha256(digests).hexdigest() != blocks["sha256"]:
            return None
        return digests

    @contextmanager
    def _marks_of(self, name: str) -> Iterator[bytearray]:
        """Lock a file against other processes. It yields a byte for each block, which is 1 once that is verified."""
        self._marks.mkdir(parents=True, exist_ok=True)
        path = self._marks / hashlib.sha256(os.fsencode(f"{self.ref.uri}/{name}")).hexdigest()
        path.touch()
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                marks = bytearray(file.read())
                yield marks
                file.seek(0)
                file.write(marks)
                file.truncate()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not unlock it if the process has forked meanwhile


def _allocated(path: Path) -> int:
    """The bytes that a file takes on disk, without its holes."""
    with ignoring(FileNotFoundError):
        return path.stat().st_blocks * 512
    return 0
