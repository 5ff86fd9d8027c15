"""Gets the files of a planned commit into the run. Each is uploaded once, and after that only copied in storage."""

import hashlib
import logging
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import replace

from ....checkpoint.disk import MOVE_SCRATCH, require_space
from ....checkpoint.listing import Item, Listing
from ....checkpoint.transfer import for_each_file
from ....checkpoint.writer import files_named, total_size, upload
from ....run.errors import StorageError
from ....run.journal.entries import LISTING_FILE, Manifest
from ....run.journal.folder import is_shared_file, shared_files_path
from ....run.store import Source
from ....run.values import Json
from ...coordinator.messages import Assignment
from ...worker.session import WorkerSession
from .changes import Changes, NodeFolder
from .plan import Plan
from .rules import FolderRules, is_inside
from .saves import old_saves

log = logging.getLogger(__name__)


class FolderUpload:
    """One rank's part of one commit. `node` is None if another rank scans this node's folder."""

    def __init__(
        self, session: WorkerSession, rules: FolderRules, node: NodeFolder | None, plan: Plan, changes: Changes
    ) -> None:
        self._session = session
        self._rules = rules
        self._node = node
        self._plan = plan
        self._early = changes.early - changes.logs
        self._own_files = plan.own_files()
        self._new = [name for name, item in plan.listing.of_kind("file").items() if not item.stored]
        self._mine = [name for name in self._new if changes.writers[name] == session.rank_info.rank]
        self._store = session.store
        self._staging = session.scratch / uuid.uuid4().hex
        self._staged: dict[str, tuple[Source, int]] = {}
        self.uploaded_size = sum(plan.listing.items[name].size for name in self._new)

    def copy_saved_files(self) -> bool:
        """Copy what the script may soon overwrite. False if it has written to one of those files meanwhile."""
        names = [name for name in self._mine if name not in self._early or name in self._own_files]
        size = sum(self._plan.listing.items[name].size for name in names)
        require_space(self._session.scratch, size)
        with self._session.busy("Copying the save", size, saves=True) as on_bytes:
            for name in names:
                self._stage(name, may_link=False)
                on_bytes(self._plan.listing.items[name].size)
        return all(self._is_intact(name) for name in names if name in self._plan.saved)

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def run(self, assignment: Assignment, earlier: Listing, best: list[str]) -> tuple[Listing, Manifest]:
        """All ranks call this. Returns the folder as it is stored, and this rank's part of the checkpoint's files."""
        path = assignment.row.checkpoint or ""
        try:
            uploaded, manifest = self._upload(path, assignment.row.step)
        finally:
            self.discard()
        parts = self._session.all_gather(("copied", assignment.call), uploaded)
        listing = self._with_uploads({name: item for part in parts for name, item in part.items()}, earlier)
        listing, copied = self._copy_in_storage(listing, path, assignment.row.step)
        listing = replace(listing, best=self._best_checkpoints(best, earlier, path))
        if self._session.rank_info.rank == 0:
            manifest |= copied
            manifest[LISTING_FILE] = self._write_listing(listing, path)
        if self._node:
            left_out = set(self._new).difference(*parts)
            self._node.mark_committed(self._plan.written - left_out, self._plan.deleted)
        return listing, manifest

    def _upload(self, path: str, step: int) -> tuple[dict[str, Item], Manifest]:
        """Upload this rank's files. One that was not copied is linked, and waits for the next commit if it changes."""
        linked = set(self._mine) - self._staged.keys()
        for name in linked:
            self._stage(name, may_link=True)
        if self._staged.keys() - self._own_files.keys():
            self._mark_folder(path)
        files: dict[str, dict[str, tuple[Source, int]]] = {path: {}, shared_files_path(path): {}}
        for name, file in self._staged.items():
            folder, key = self._place_of(name, path)
            files[folder][key] = file
        size = total_size(self._staged)
        with self._session.busy(f"Uploading the checkpoint of step {step}", size, saves=True) as on_bytes:
            manifests = {folder: upload(self._store, folder, files[folder], on_bytes) for folder in files}
        uploaded = {}
        for name in self._staged:
            folder, key = self._place_of(name, path)
            if name in linked and folder != path and not self._is_intact(name):
                self._store.delete_file(f"{folder}/{key}")
                continue
            entry = manifests[folder][key]
            item = self._plan.listing.items[name]
            uploaded[name] = replace(item, size=entry["size"], sha256=entry["sha256"], stored=f"{folder}/{key}")
        return uploaded, manifests[path]

    def _place_of(self, name: str, path: str) -> tuple[str, str]:
        """The folder in which the checkpoint at `path` stores a file, and the file's name there."""
        if name in self._own_files:
            return path, self._own_files[name]
        return shared_files_path(path), _shared_name(name)

    def _mark_folder(self, path: str) -> None:
        """Call this before storing a shared file. A clean-up finds those only through their checkpoint's folder."""
        self._store.write(f"{path}/{LISTING_FILE}", b"")

    def _stage(self, name: str, may_link: bool) -> None:
        source = self._rules.path / name
        target = self._staging / str(len(self._staged))
        try:
            self._staging.mkdir(exist_ok=True)
            if may_link and source.stat().st_dev == self._staging.stat().st_dev:
                os.link(source, target)
            else:
                shutil.copyfile(source, target)
        except OSError as error:
            if not source.exists():
                log.debug("The script deleted %s before it was copied: %s", name, error)
                return
            raise StorageError(f"Could not copy {name} for its upload: {error}. {MOVE_SCRATCH}") from None
        self._staged[name] = files_named(self._staging, [target.name])[target.name]

    def _is_intact(self, name: str) -> bool:
        return name in self._staged and self._node is not None and self._node.is_unchanged(name)

    def _with_uploads(self, uploaded: dict[str, Item], earlier: Listing) -> Listing:
        """The planned listing as it is stored. A file that no rank uploaded keeps its earlier version, if any."""
        items = dict(self._plan.listing.items)
        for name in self._new:
            if name in uploaded:
                items[name] = uploaded[name]
            elif name in earlier.items:
                items[name] = earlier.items[name]
            else:
                del items[name]
        return replace(self._plan.listing, items=items)

    def _copy_in_storage(self, listing: Listing, path: str, step: int) -> tuple[Listing, Manifest]:
        """Fill the checkpoint's own folder, and take from earlier checkpoints' folders what must outlive them."""
        old = set(old_saves(listing, self._rules))
        targets = {}
        manifest = {}
        for name, item in listing.of_kind("file").items():
            if item.stored.startswith(f"{path}/"):
                continue
            folder, key = self._place_of(name, path)
            if folder == path:
                manifest[key] = {"size": item.size, "sha256": item.sha256}
            elif is_shared_file(item.stored) or is_inside(name, old):
                continue
            targets[name] = f"{folder}/{key}"
        if targets and self._session.rank_info.rank == 0:
            self._mark_folder(path)
            copy_items(self._session, listing, targets, f"Completing the checkpoint of step {step}")
        moved = {name: replace(listing.items[name], stored=target) for name, target in targets.items()}
        return replace(listing, items=listing.items | moved), manifest

    def _best_checkpoints(self, best: list[str], earlier: Listing, path: str) -> dict[str, str]:
        """Maps each save that the framework calls its best to the checkpoint that committed it.

        A trainer knows only of its own model, so those of the script's earlier models are added, after its own.
        """
        model = self._rules.model_of(self._plan.listing.last_written)
        of_other_models = [save for save in earlier.best if self._rules.model_of(save) not in ("", model)]
        checkpoints = {}
        for save in [*best, *of_other_models]:
            if any(is_inside(name, {save}) for name in self._plan.saved):
                checkpoints[save] = path
            elif save in earlier.best:
                checkpoints[save] = earlier.best[save]
        return checkpoints

    def _write_listing(self, listing: Listing, path: str) -> Json:
        """Returns its entry in the checkpoint's files, with what the journal's readers need to know of it."""
        data = listing.to_bytes()
        self._store.write(f"{path}/{LISTING_FILE}", data)
        entry = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "best": list(listing.best.values())}
        if not listing.matches:
            entry["download_size"] = sum(item.size for item in listing.items.values())
        return entry


def copy_items(session: WorkerSession, listing: Listing, targets: Mapping[str, str], label: str) -> None:
    """Copy stored files inside the storage. `targets` maps their names to their new keys."""
    with session.busy(label, sum(listing.items[name].size for name in targets), saves=True) as on_bytes:

        def copy(name: str) -> None:
            item = listing.items[name]
            session.store.copy(item.stored, targets[name], item.size)
            on_bytes(item.size)

        for_each_file(copy, targets)


def _shared_name(name: str) -> str:
    """A key that every storage takes, whatever characters the file's path has."""
    readable = re.sub(r"[^A-Za-z0-9_.-]", "_", posixpath.basename(name))[-60:]
    return f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}-{readable}"
