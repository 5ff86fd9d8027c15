"""Makes a node's working folder what a listing says. Files that it still has unchanged are not fetched again."""

import logging
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ....checkpoint.disk import require_space
from ....checkpoint.listing import Item, Listing
from ....checkpoint.ranges import download_file
from ....checkpoint.transfer import OnBytes, for_each_file
from ....run.errors import DamagedCheckpointError, InputError
from ....run.store import Store
from .changes import status_of, walk
from .rules import UNFINISHED_SAVES, FolderRules, is_inside
from .saves import old_saves, without

log = logging.getLogger(__name__)

_NEVER_READ = 1_000_000_000
"""The access time, in nanoseconds, that a restored file gets. The kernel replaces it when the file is first read."""


def within_the_folders(listing: Listing, rules: FolderRules) -> Listing:
    """The listing without the names that lead elsewhere, as after a change of an absolute `checkpoint_glob`."""
    elsewhere = {name for name in listing.items if rules.name_of(rules.path / name) != name}
    return without(listing, elsewhere)


def remove_what_is_not_listed(rules: FolderRules, listing: Listing) -> None:
    """Leave only the files of the working folder that are as they were committed."""
    for name, entry in reversed(list(walk(replace(rules, exclude=()), ""))):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(Path(entry.path, "__pycache__"), ignore_errors=True)
            if not os.listdir(entry.path):
                os.rmdir(entry.path)
        elif not _is_as_listed(rules, name, listing.items.get(name)):
            os.unlink(entry.path)


def set_unfinished_saves_aside(rules: FolderRules, listing: Listing, run_began: float) -> None:
    """Move the uncommitted saves that this run wrote outside the working folder. Nothing is deleted there."""
    if rules.outside_folder is None:
        return
    folder = Path(rules.outside_folder)
    if any(Path(shared).is_relative_to(folder) for shared in (Path.home(), tempfile.gettempdir(), rules.path)):
        raise InputError(f"checkpoint_glob would commit all of {folder}. Give the script a folder of its own below it.")
    folder.mkdir(parents=True, exist_ok=True)
    committed_at = max((item.modified for item in listing.items.values()), default=run_began * 1e9)
    aside = folder / UNFINISHED_SAVES / uuid.uuid4().hex[:8]
    for name, _ in list(walk(rules, rules.outside_folder)):
        status = status_of(rules, name)
        if status and rules.match_of(name) and name not in listing.items and status.modified > committed_at:
            target = aside / os.path.relpath(name, folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.rename(name, target)


def missing_files(rules: FolderRules, listing: Listing) -> dict[str, Item]:
    return {name: item for name, item in listing.of_kind("file").items() if not _is_as_listed(rules, name, item)}


def restore(rules: FolderRules, listing: Listing, store: Store, on_bytes: OnBytes) -> set[str]:
    """Put the listed items back. Returns the old saves that were left out as damaged. Other damage raises."""
    missing = missing_files(rules, listing)
    require_space(rules.path, sum(item.size for name, item in missing.items() if not os.path.isabs(name)))
    optional = old_saves(listing, rules).keys() - listing.best.keys()
    damaged = set()

    def fetch(name: str) -> None:
        try:
            _fetch_file(rules, name, missing[name], store, on_bytes)
        except DamagedCheckpointError as error:
            if not is_inside(name, optional):
                raise
            log.debug("An old save is damaged: %s", error)
            damaged.add(rules.match_of(name) or name)

    for_each_file(fetch, missing)
    for match in damaged:
        _remove(rules.path / match)
    listing = without(listing, damaged)
    for name in listing.of_kind("folder"):
        (rules.path / name).mkdir(parents=True, exist_ok=True)
    for name, item in listing.of_kind("link").items():  # after the files, so that none is written through a link
        (rules.path / name).parent.mkdir(parents=True, exist_ok=True)
        _remove(rules.path / name)
        (rules.path / name).symlink_to(item.target)
    for name, item in listing.items.items():
        os.utime(rules.path / name, ns=(_NEVER_READ, item.modified), follow_symlinks=False)
    return damaged


def _fetch_file(rules: FolderRules, name: str, item: Item, store: Store, on_bytes: OnBytes) -> None:
    """Fetch under another name and rename once verified. That also spares the bytes of an input with this name."""
    target = rules.path / name
    draft = target.with_name(f".xtrain-{uuid.uuid4().hex}")
    try:
        download_file(store, item.stored, {"size": item.size, "sha256": item.sha256}, draft, on_bytes)
        draft.chmod(item.mode | stat.S_IRUSR)
        os.utime(draft, ns=(_NEVER_READ, item.modified))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def mark_unread(rules: FolderRules, names: Collection[str]) -> None:
    for name in names:
        os.utime(rules.path / name, ns=(_NEVER_READ, os.stat(rules.path / name).st_mtime_ns))


def was_any_read(rules: FolderRules, names: Collection[str]) -> bool | None:
    """Whether any process has read one of these restored files. None if that cannot be known."""
    is_known = _records_reads(rules.path.parent)
    for name in names:
        try:
            if os.stat(rules.path / name).st_atime_ns != _NEVER_READ:
                return True
        except OSError as error:
            log.debug("The script has deleted or moved a restored file: %s", error)
            is_known = False
        if os.path.isabs(name):  # on another disk
            is_known = False
    if is_known:
        return False
    return None


def _records_reads(folder: Path) -> bool:
    """Whether the disk records when a file is read. One that is mounted with `noatime` does not."""
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"-")
        os.utime(probe.name, ns=(_NEVER_READ, os.stat(probe.name).st_mtime_ns))
        Path(probe.name).read_bytes()
        return os.stat(probe.name).st_atime_ns != _NEVER_READ


def _is_as_listed(rules: FolderRules, name: str, item: Item | None) -> bool:
    if item is None or item.kind != "file":
        return False
    status = status_of(rules, name)
    if status is None:
        return False
    return stat.S_ISREG(status.mode) and (status.size, status.modified) == (item.size, item.modified)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
