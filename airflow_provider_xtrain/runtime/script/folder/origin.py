"""Finds out where a script had written the files of a stored checkpoint."""

import json
import posixpath
from dataclasses import replace

from ....checkpoint.listing import Listing
from ....checkpoint.ref import CheckpointRef
from ....run.arguments.script_checks import path_inside
from ....run.journal.entries import LISTING_FILE
from ...common.process import ACCESS

ORIGIN_FILE = ".xtrain-origin.json"
"""The file that says where the script wrote a checkpoint of format 2, and whether that is one file or a folder."""

WARM_START_FOLDER = "resume_from_checkpoint"


def origin_of(ref: CheckpointRef) -> tuple[str, str]:
    """The folder in which the script wrote the checkpoint's files, and the path for `{checkpoint}`."""
    store = ACCESS.open(ref.uri)
    if LISTING_FILE in ref.files:
        listing = Listing.read(store, ref.files)
        if not listing.matches:
            return "", _checked(listing.last_written.lstrip("/") or ".")
        path = _checked(listing.matches[-1])
        is_file = path in listing.of_kind("file")
    elif ORIGIN_FILE in ref.files:
        replace(ref, files={ORIGIN_FILE: ref.files[ORIGIN_FILE]}).download(ACCESS, None)  # only verifies it
        origin = json.loads(store.read(ORIGIN_FILE) or b"")
        path = _checked(origin["path"])
        is_file = origin["is_file"]
    else:
        return WARM_START_FOLDER, WARM_START_FOLDER
    if is_file:
        return posixpath.dirname(path), path
    return path, path


def _checked(path: str) -> str:
    if path != ".":
        path_inside(path.lstrip("/"), "The path that the checkpoint names")
    return path
