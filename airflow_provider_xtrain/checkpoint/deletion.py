"""Deleting a checkpoint, with the files of a script's working folder that no other checkpoint refers to."""

import logging

from ..run.journal.entries import LISTING_FILE
from ..run.journal.folder import Run, block_hashes_path, is_shared_file, shared_files_path, trial_of
from .listing import Listing
from .transfer import for_each_file

log = logging.getLogger(__name__)


def delete_checkpoint(run: Run, path: str) -> None:
    """Delete a checkpoint that the journal has dropped. Its own folder goes last, as a clean-up finds it by that."""
    spec = run.journal.state.spec
    if spec and spec.script:
        for_each_file(run.store.delete_file, _unused_files(run, path))
    hashes = block_hashes_path(path)
    if hashes:
        run.store.delete(hashes)
    run.store.delete(path)


def _unused_files(run: Run, path: str) -> set[str]:
    """The shared files that this checkpoint uploaded or refers to, and that no remaining one needs."""
    uploaded_to = shared_files_path(path)
    unused = {f"{uploaded_to}/{name}" for name in run.store.files(uploaded_to)}
    unused |= _shared_files(run, path) or set()
    if not unused:
        return unused
    state = run.journal.read()
    for other in state.stored_paths - {path}:
        if trial_of(other) != trial_of(path):
            continue
        needed = _shared_files(run, other)
        checkpoint = state.checkpoint_at(other)
        if needed is None and checkpoint and LISTING_FILE in checkpoint.files:
            return set()  # it is damaged or was dropped just now, so what it needs is unknown
        unused -= needed or set()
    return unused


def _shared_files(run: Run, path: str) -> set[str] | None:
    """The shared files that a checkpoint refers to, or None if it has no readable listing."""
    try:
        listing = Listing.parse(run.store.read(f"{path}/{LISTING_FILE}") or b"")
    except (ValueError, KeyError, TypeError) as error:
        log.debug("The listing of %s cannot be read: %r", path, error)
        return None
    return {item.stored for item in listing.items.values() if is_shared_file(item.stored)}
