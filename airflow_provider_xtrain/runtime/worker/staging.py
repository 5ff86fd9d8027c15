"""Copying a reported checkpoint's files to scratch space, so that training can go on while they are uploaded."""

import os
import shutil
import zlib
from pathlib import Path

from ...checkpoint.disk import MOVE_SCRATCH, require_space
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, total_size
from ...run.errors import StorageError
from ...run.logs import ignoring
from ...run.store import Source


def checksum(source: Source, on_bytes: OnBytes) -> int:
    """Returns a CRC-32, which is fast enough to compare a file with another rank's."""
    crc = 0
    with source() as stream:
        while data := stream.read(1 << 20):
            crc = zlib.crc32(data, crc)
            on_bytes(len(data))
    return crc


def stage(folder: Path, files: Files, target: Path, may_link: bool, on_bytes: OnBytes) -> None:
    """With `may_link`, the caller will not write to the files again, so a hard link can replace the copy."""
    advice = f"{MOVE_SCRATCH} With background_upload=False, no copy is needed."
    try:
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        to_copy = {name: file for name, file in files.items() if not (may_link and _link(folder / name, target / name))}
        require_space(target, total_size(to_copy), advice)
        for name, (_, size) in to_copy.items():
            shutil.copyfile(folder / name, target / name)
            on_bytes(size)
    except OSError as error:
        shutil.rmtree(target, ignore_errors=True)
        raise StorageError(f"Could not copy the checkpoint for its upload: {error}. {advice}") from None


def _link(source: Path, target: Path) -> bool:
    with ignoring(OSError):  # for example, the target is on another disk
        if not source.is_symlink() and source.stat().st_nlink == 1:
            os.link(source, target)
            return True
    return False
