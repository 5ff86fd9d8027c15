"""The file in a script's checkpoint that lists its working folder, and says where in the run each file is stored.

A file is uploaded once, and later checkpoints refer to it. docs/format.md describes the keys.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Literal

from ..run.errors import DamagedCheckpointError
from ..run.journal.entries import LISTING_FILE, Manifest
from ..run.store import Store
from ..run.values import Json, build, encode

Kind = Literal["file", "link", "folder"]


@dataclass(frozen=True)
class Item:
    kind: Kind
    modified: int
    """The modification time, in nanoseconds."""

    size: int = 0
    mode: int = 0
    target: str = ""
    """What a link points to."""

    sha256: str = ""
    stored: str = ""
    """The path in the run that has a file's bytes. It is empty until the file is uploaded."""


@dataclass(frozen=True)
class Listing:
    path: str = ""
    """The absolute path that the working folder had."""

    items: dict[str, Item] = field(default_factory=dict)
    """All that the script has written, by its path in the working folder. What lies outside has an absolute path."""

    matches: list[str] = field(default_factory=list)
    """The matches of `checkpoint_glob` that the checkpoint's own folder holds."""

    last_written: str = ""
    """The path that replaces `{checkpoint}`."""

    optimizer_steps: int = 0
    trainers: list[Json] = field(default_factory=list)
    """What each call of Transformers' `train()` or Lightning's `fit()` needs in order to resume."""

    best: dict[str, str] = field(default_factory=dict)
    """The saves that the framework calls its best, each with the path of the checkpoint that committed it."""

    @classmethod
    def parse(cls, data: bytes) -> Listing:
        fields = json.loads(data)
        items = {name: build(Item, item) for name, item in fields["items"].items()}
        return build(cls, {**fields, "items": items})

    @classmethod
    def read(cls, store: Store, checkpoint_files: Manifest) -> Listing:
        """Read the listing from a `store` that is rooted at the checkpoint. Raises `DamagedCheckpointError`."""
        data = store.read(LISTING_FILE)
        if data is None:
            raise DamagedCheckpointError(f"{store.uri}/{LISTING_FILE} is missing.")
        checksum = hashlib.sha256(data).hexdigest()
        if checksum != checkpoint_files[LISTING_FILE].get("sha256", checksum):
            raise DamagedCheckpointError(f"{store.uri}/{LISTING_FILE} was altered: its checksum differs.")
        return cls.parse(data)

    def to_bytes(self) -> bytes:
        items = {name: _without_defaults(item) for name, item in self.items.items()}
        return encode({**vars(self), "items": items})

    def of_kind(self, kind: Kind) -> dict[str, Item]:
        return {name: item for name, item in self.items.items() if item.kind == kind}


def _without_defaults(item: Item) -> Json:
    return {key: value for key, value in vars(item).items() if value or key == "modified"}


def path_in_download(name: str) -> str:
    """What a script wrote to `/scratch/out` is downloaded to `scratch/out`."""
    return name.lstrip("/")
