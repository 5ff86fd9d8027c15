"""Finding a checkpoint in storage, and downloading it verified against its commit."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..run.arguments.spec import Spec
from ..run.errors import DamagedCheckpointError, InputError
from ..run.journal.entries import LISTING_FILE, Checkpoint, Commit, Manifest, size_of
from ..run.journal.folder import Run
from ..run.journal.journal import entry_key
from ..run.store import Access
from .artifacts import read_contents
from .disk import empty_folder, require_space
from .listing import Listing, path_in_download
from .ranges import download_file
from .transfer import OnBytes, for_each_file, ignore_progress

INSIDE_A_RUN = re.compile(r"(?P<run>.+/gen-\d+)/(?P<path>attempts/\d+/((?P<checkpoint>checkpoints/[^/]+)|artifacts))")
"""Matches the URI of a run's checkpoint, or of its artifacts."""


@dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint in storage, and the files that it should hold."""

    uri: str
    files: Manifest
    folders: Sequence[str] = ()
    links: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, checkpoint: Checkpoint) -> CheckpointRef:
        return cls(run.uri_of(checkpoint.path), checkpoint.files, checkpoint.folders)

    @classmethod
    def find(cls, uri: str, access: Access) -> CheckpointRef:
        """The checkpoint at a URI. A run's has the files that its commit lists, and any other folder those it holds."""
        inside = INSIDE_A_RUN.fullmatch(uri)
        if inside and inside["checkpoint"]:
            run = Run(inside["run"], access)
            if run.store.read(entry_key(1)) is not None:
                return cls.of(run, _committed(run, inside["path"], uri))
        sizes = access.open(uri).files()
        if not sizes:
            raise InputError(f"There is no checkpoint at {uri}: it must be a folder with files in it.")
        if any(name.endswith(entry) for name in sizes for entry in ("journal/000001.json", "manager_snapshot.json")):
            raise InputError(f"{uri} holds a whole run. Name the folder of one of its checkpoints.")
        contents = read_contents(access.open(uri), sizes)
        return cls(uri, contents.files, contents.folders, contents.links)

    def for_download(self, access: Access) -> CheckpointRef:
        """The files that a user gets. A script's checkpoint with no match of `checkpoint_glob` is its whole folder."""
        if self.files.keys() != {LISTING_FILE}:
            return self
        return self.working_folder(Listing.read(access.open(self.uri), self.files))

    def working_folder(self, listing: Listing) -> CheckpointRef:
        """The files of this checkpoint's listing. Each names the path in the run at which it is `stored`."""
        inside = INSIDE_A_RUN.fullmatch(self.uri)
        if inside is None:
            raise InputError(f"{self.uri} only lists files that are in its run. Copy it with `xtrain download`.")
        files = {
            path_in_download(name): {"size": item.size, "sha256": item.sha256, "stored": item.stored}
            for name, item in listing.of_kind("file").items()
        }
        folders = [path_in_download(name) for name in listing.of_kind("folder")]
        links = {path_in_download(name): item.target for name, item in listing.of_kind("link").items()}
        return CheckpointRef(inside["run"], files, folders, links)

    def check_names(self) -> None:
        for name in (*self.files, *self.folders, *self.links):
            if name.startswith("/") or ".." in name.split("/"):
                raise DamagedCheckpointError(f"{self.uri} lists {name!r}, which is outside it.")

    def check_sizes(self, access: Access) -> None:
        """Find a missing or cut file by a listing, without reading any."""
        found = access.open(self.uri).files()
        for name, about in self.files.items():
            if name not in found:
                raise DamagedCheckpointError(f"{self.uri}/{name} is missing.")
            if found[name] != about["size"]:
                raise DamagedCheckpointError(f"{self.uri}/{name} has {found[name]:,} bytes, not {about['size']:,}.")

    def download(self, access: Access, target: Path | None, on_bytes: OnBytes = ignore_progress) -> None:
        """Fetch and verify in one pass. With no target, only verify. Raises `DamagedCheckpointError`."""
        self.check_names()
        store = access.open(self.uri)

        def fetch(name: str) -> None:
            about = self.files[name]
            download_file(store, about.get("stored", name), about, target and target / name, on_bytes)

        for_each_file(fetch, self.files)
        if target:
            for name in self.folders:
                (target / name).mkdir(parents=True, exist_ok=True)
            _make_links_that_stay_inside(target.resolve(), self.links)

    def download_to_empty_folder(self, access: Access, folder: Path, on_bytes: OnBytes = ignore_progress) -> None:
        ref = self.for_download(access)
        with empty_folder(folder):
            require_space(folder, size_of(ref.files), "Download it to a larger disk.")
            ref.download(access, folder, on_bytes)


def _committed(run: Run, path: str, uri: str) -> Checkpoint:
    """The checkpoint that a run keeps at `path`. `uri` is its name for the user."""
    state = run.journal.read()
    if state.deleted:
        raise InputError(f"There is no checkpoint at {uri}: its run was deleted.")
    kept = state.checkpoint_at(path)
    if kept:
        return kept
    if path in state.held:  # held, though its trial has since restarted from zero
        checkpoints = (entry.checkpoint for entry in run.journal.entries() if isinstance(entry, Commit))
        return next(checkpoint for checkpoint in checkpoints if checkpoint.path == path)
    raise InputError(
        f"{uri} is not a checkpoint that its run keeps: it was dropped by `keep_checkpoints`, found damaged, "
        "or never committed. Take the one in the run's result, or one from XTrainCheckpointSensor."
    )


def is_in_a_run(uri: str) -> bool:
    """Whether the URI names a run's checkpoint or its artifacts."""
    return INSIDE_A_RUN.fullmatch(uri) is not None


def _make_links_that_stay_inside(folder: Path, links: Mapping[str, str]) -> None:
    for name in links:  # all folders first, so that no link is made through another
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        (folder / name).symlink_to(target)
    leading_out = [name for name in links if not Path(os.path.realpath(folder / name)).is_relative_to(folder)]
    for name in leading_out:
        (folder / name).unlink()


def check_warm_start(spec: Spec, access: Access) -> None:
    """Fail early if `resume_from_checkpoint` names no checkpoint."""
    if spec.resume_from_checkpoint:
        CheckpointRef.find(spec.resume_from_checkpoint, access)
