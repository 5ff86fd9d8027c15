"""Copying a reported checkpoint's files to scratch space, so that training can go on while they are uploaded."""

import os
import shutil
import zlib
from pathlib import Path

from ...checkpoint.disk import MOVE_SCRATCH, require_space
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, files_named, total_size
from ...run.errors import StorageError
from ...run.logs import ignoring
from ...run.store import Source
from ..coordinator.rank_files import FileNames


def checksum(source: Source, on_bytes: OnBytes) -> int:
    """Returns a CRC-32, which is fast enough to compare a file with another rank's."""
    crc = 0
    with source() as stream:
        for data in iter(lambda: stream.read(1 << 20), b""):
            crc = zlib.crc32(data, crc)
            on_bytes(len(data))
    return crc


def renamed_files(folder: Path, names: FileNames) -> Files:
    """Returns the folder's files under the names that they have in the checkpoint."""
    files = files_named(folder, names.values())
    return {stored_name: files[name] for stored_name, name in names.items()}


def stage(folder: Path, names: FileNames, target: Path, may_link: bool, on_bytes: OnBytes) -> Files:
    """Returns the copies. With `may_link`, nothing will write to the files again, so hard links can serve."""
    advice = f"{MOVE_SCRATCH} With background_upload=False, no copy is needed."
    try:
        to_copy = {}
        for stored_name, name in names.items():
            (target / stored_name).parent.mkdir(parents=True, exist_ok=True)
            is_linked = may_link and _link(folder / name, target / stored_name)
            if not is_linked:
                to_copy[stored_name] = name
        files = renamed_files(folder, to_copy)
        require_space(target, total_size(files), advice)
        for stored_name, (_, size) in files.items():
            shutil.copyfile(folder / names[stored_name], target / stored_name)
            on_bytes(size)
    except OSError as error:
        shutil.rmtree(target, ignore_errors=True)
        raise StorageError(f"Could not copy the checkpoint for its upload: {error}. {advice}") from None
    return files_named(target, names)


def _link(source: Path, target: Path) -> bool:
    with ignoring(OSError):  # for example, the target is on another disk
        if not source.is_symlink() and source.stat().st_nlink == 1:
            os.link(source, target)
            return True
    return False
