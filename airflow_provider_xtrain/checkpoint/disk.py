"""The local disk that a checkpoint is written to: whether it has room, and leaving no partial files on it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..run.errors import InputError, StorageError

MOVE_SCRATCH = "Free some disk, or point TMPDIR at a larger one: for a job, in runtime_env's env_vars."


def describe_size(size: float) -> str:
    if size >= 1 << 30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.1f} MiB"


def require_space(folder: Path, size: int, advice: str = MOVE_SCRATCH) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise StorageError(
            f"The checkpoint needs {describe_size(size)} in {folder}, which has {describe_size(free)} free. {advice}"
        )


@contextmanager
def empty_folder(folder: Path) -> Iterator[None]:
    """Guard a block that fills the folder. Nothing is overwritten, and a failure leaves the folder as it was."""
    try:
        existed = folder.exists()
        if existed and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder. Name a new one, so that no file is overwritten.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use the folder {folder}: {error.strerror}.") from None
    try:
        yield
    except BaseException:
        made = list(folder.iterdir()) if existed else [folder]
        for path in made:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise
