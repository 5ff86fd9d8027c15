"""Stores what a script leaves in its working folder as the run's artifacts."""

from collections.abc import Mapping

from ....checkpoint.artifacts import Contents
from ....checkpoint.listing import Listing, path_in_download
from ....checkpoint.writer import files_named
from ...worker.session import WorkerSession
from .rules import FolderRules, numbers_in
from .saves import linked_matches, old_saves, without
from .transfer import copy_items


def upload_artifacts(session: WorkerSession, rules: FolderRules, listing: Listing, writers: Mapping[str, int]) -> None:
    """All ranks call this. The artifacts are the folder without its numbered saves, which are checkpoints.

    A script that trains several models, such as folds, has the last save of each among them.
    """
    numbered = {match for match in listing.matches if numbers_in(rules.wildcard_text(match))}
    numbered -= {match for match in numbered if rules.model_of(match)}
    numbered -= linked_matches(listing, rules)
    listing = without(listing, numbered | old_saves(listing, rules).keys())
    files = listing.of_kind("file")

    mine = [name for name, item in files.items() if not item.stored and writers[name] == session.rank_info.rank]
    on_disk = files_named(rules.path, [name for name in mine if (rules.path / name).is_file()])
    to_upload = {path_in_download(name): file for name, file in on_disk.items()}
    if session.rank_info.rank != 0:
        session.artifacts.upload(to_upload)
        return

    targets = {
        name: f"{session.artifacts.path}/{path_in_download(name)}" for name, item in files.items() if item.stored
    }
    copy_items(session, listing, targets, "Copying the artifacts")
    manifest = {path_in_download(name): {"size": files[name].size, "sha256": files[name].sha256} for name in targets}
    folders = [path_in_download(name) for name in listing.of_kind("folder")]
    links = {path_in_download(name): item.target for name, item in listing.of_kind("link").items()}
    session.artifacts.upload(to_upload, also_stored=Contents(manifest, folders, links))
