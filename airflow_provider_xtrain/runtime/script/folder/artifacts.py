"""Stores what a script leaves in its working folder as the run's artifacts."""

from collections.abc import Mapping

from ....checkpoint.artifacts import Contents, artifacts_path, write_checksums
from ....checkpoint.listing import Listing, path_in_download
from ....checkpoint.writer import files_named, total_size, upload
from ...coordinator.rendezvous import Rendezvous
from ...worker.session import WorkerSession
from .rules import FolderRules, numbers_in
from .saves import linked_matches, old_saves, without
from .transfer import copy_items


def upload_artifacts(session: WorkerSession, rules: FolderRules, listing: Listing, writers: Mapping[str, int]) -> None:
    """All ranks call this. The artifacts are the folder without its numbered saves, which are checkpoints."""
    numbered = {match for match in listing.matches if numbers_in(rules.wildcard_text(match))}
    numbered -= linked_matches(listing, rules)
    listing = without(listing, numbered | old_saves(listing, rules).keys())
    files = listing.of_kind("file")
    path = artifacts_path(session.context.attempt, session.rank_info.trial)
    store = session.store

    mine = [name for name, item in files.items() if not item.stored and writers[name] == session.rank_info.rank]
    on_disk = files_named(rules.path, [name for name in mine if (rules.path / name).is_file()])
    with session.busy("Uploading the artifacts", total_size(on_disk)) as on_bytes:
        uploaded = upload(store, path, {path_in_download(name): file for name, file in on_disk.items()}, on_bytes)
    parts = session.context.coordinator.call(Rendezvous.all_gather, session.rank_info, "artifacts", uploaded)
    if session.rank_info.rank != 0:
        return

    targets = {name: f"{path}/{path_in_download(name)}" for name, item in files.items() if item.stored}
    copy_items(session, listing, targets, "Copying the artifacts")
    manifest = {path_in_download(name): {"size": files[name].size, "sha256": files[name].sha256} for name in targets}
    for part in parts:
        manifest |= part
    folders = [path_in_download(name) for name in listing.of_kind("folder")]
    links = {path_in_download(name): item.target for name, item in listing.of_kind("link").items()}
    write_checksums(store, path, Contents(manifest, folders, links))
