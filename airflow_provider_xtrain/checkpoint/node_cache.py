"""Downloading a checkpoint once for all the ranks on a node."""

import fcntl
import hashlib
from pathlib import Path

from ..run.errors import DamagedCheckpointError
from ..run.store import Access
from .reader import CheckpointRef


def fetch_once(ref: CheckpointRef, access: Access, shared_folder: Path) -> tuple[Path, str | None]:
    """The local copy's folder, and what is wrong with it, if anything. The first caller downloads, and others wait."""
    folder = shared_folder / f"start-{hashlib.sha256(ref.uri.encode()).hexdigest()[:12]}"
    with folder.with_suffix(".status").open("a+") as status_file:
        fcntl.flock(status_file, fcntl.LOCK_EX)
        status_file.seek(0)
        if not (status := status_file.read()):
            try:
                ref.download(access, folder)
                status = "valid"
            except DamagedCheckpointError as error:
                status = str(error)
            status_file.write(status)
    return folder, None if status == "valid" else status
