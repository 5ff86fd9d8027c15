"""Local scratch folders, under TMPDIR."""

import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

from ...run.logs import ignoring

_GRACE = 5.0
"""Seconds for which a new folder is left alone, as its owner may not have locked it yet."""


class HeldFolder:
    """A folder that `remove_if_free` leaves alone while any process holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        while True:
            with ignoring(FileNotFoundError):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._held = os.open(path, os.O_RDONLY)
                fcntl.flock(self._held, fcntl.LOCK_SH)
                if path.exists() and os.path.samestat(os.fstat(self._held), path.stat()):
                    return
                os.close(self._held)  # another process removed it before it was locked

    def release(self) -> None:
        fcntl.flock(self._held, fcntl.LOCK_UN)
        os.close(self._held)

    def release_in_child(self) -> None:
        """Call this after a fork. The lock is shared with the parent, which keeps it."""
        os.close(self._held)

    def remove(self) -> None:
        """Remove the folder, even if another process holds it."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()

    def close(self) -> None:
        """Release the folder, and remove it unless another process holds it."""
        self.release()
        remove_if_free(self.path)


class Scratch(HeldFolder):
    """A scratch folder. Opening it removes the folders beside it that nobody holds, such as a killed process's."""

    def __init__(self, name: str, parent: Path | None = None) -> None:
        if parent is None:
            parent = scratch_root()
            parent.mkdir(mode=0o700, exist_ok=True)
        super().__init__(parent / name)
        for other in parent.iterdir():
            with ignoring(OSError):
                if time.time() - other.stat().st_mtime > _GRACE:
                    remove_if_free(other)


def scratch_root() -> Path:
    return Path(tempfile.gettempdir(), f"xtrain-{os.getuid()}")


def job_scratch_name(run_id: str, attempt: int) -> str:
    """The name of a job's folder on each node. It outlives the workers, so that a restart finds their files."""
    return f"job-{run_id}-{attempt}"


def remove_if_free(folder: Path) -> None:
    with ignoring(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.close(descriptor)
