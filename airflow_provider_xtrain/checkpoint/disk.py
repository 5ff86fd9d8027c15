"""The local disk that a checkpoint is written to: whether it has room, and leaving no partial files on it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..run.errors import InputError, StorageError

MOVE_SCRATCH = "Free some disk, or point TMPDIR at a larger one: for a job, in runtime_env's env_vars."


def describe_size(size: float) -> str:
    unit, name = (1 << 30, "GiB") if size >= 1 << 30 else (1 << 20, "MiB")
    return f"{size / unit:,.1f} {name}"


def require_space(folder: Path, size: int, advice: str = MOVE_SCRATCH) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise StorageError(
            f"The checkpoint needs {describe_size(size)} in {folder}, which has {describe_size(free)} free. {advice}"
        )


@contextmanager
def empty_folder(folder: Path) -> Iterator[None]:
    """For a block that fills the folder. It overwrites nothing, and after a failure is as it was: empty or absent."""
    try:
        if (existed := folder.exists()) and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder. Name a new one, so that no file is overwritten.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use the folder {folder}: {error.strerror}.") from None
    try:
        yield
    except BaseException:
        for path in list(folder.iterdir()) if existed else [folder]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        raise
