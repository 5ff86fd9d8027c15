"""Local scratch folders, under TMPDIR."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path


class Scratch:
    """A local folder that exists while any process has it open. Creating one removes those of killed processes."""

    def __init__(self, name: str) -> None:
        root = Path(tempfile.gettempdir(), f"xtrain-{os.getuid()}")
        root.mkdir(mode=0o700, exist_ok=True)
        for other in root.iterdir():
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > 5:  # a newer folder's owner may not have locked it yet
                    _remove_if_free(other)
        self.path = root / name
        self.path.mkdir(exist_ok=True)
        self._held = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._held, fcntl.LOCK_SH)

    def close(self) -> None:
        fcntl.flock(self._held, fcntl.LOCK_UN)
        os.close(self._held)
        with suppress(OSError):
            _remove_if_free(self.path)


def _remove_if_free(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)
