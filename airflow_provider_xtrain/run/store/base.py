"""What a run needs of its storage."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import IO

from ..errors import InputError
from ..logs import ignoring
from ..values import Json

Source = Callable[[], IO[bytes]]
"""Opens the bytes to upload. It is called again when an upload starts over."""


COPY_BUFFER = 1 << 20


class Store(ABC):
    """Files under one root. Keys are relative, with `/` between folders. Failures are `XTrainError`s."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The file's bytes, or None if it does not exist."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace the file in one step."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write the file only if it is absent. False may also mean that our own write's reply was lost."""

    def is_first_to_create(self, key: str) -> bool:
        """Create a marker file. This is true for exactly one caller, even if the reply to its write is lost."""
        nonce = uuid.uuid4().hex.encode()
        return self.create(key, nonce) or self.read(key) == nonce

    @abstractmethod
    def names(self, folder: str = "", after: str = "") -> list[str]:
        """The files and folders directly in a folder that sort after `after`, in order."""

    @abstractmethod
    def files(self, folder: str = "") -> dict[str, int]:
        """The size of every file at any depth of a folder, by its path from there."""

    @abstractmethod
    def versions(self) -> dict[str, tuple[int, str]]:
        """The size of every file, and a text that changes when the file does. A root that is a file has the key ""."""

    @abstractmethod
    def copy(self, source: str, key: str, size: int) -> None:
        """Copy a file of this size to another key, inside the storage."""

    @abstractmethod
    def delete(self, folder: str) -> None:
        """Remove a folder and all in it, if it exists."""

    @abstractmethod
    def delete_file(self, key: str) -> None:
        """Remove a file, if it exists."""

    def remove_empty_folders(self, levels: int) -> None:  # noqa: B027
        """Remove the root and its nearest parents, `levels` folders in all, if they are empty. S3 has none."""

    @abstractmethod
    def upload(self, key: str, source: Source, size: int) -> None:
        """Write a file of about this size, in bounded memory."""

    @abstractmethod
    def read_range(self, key: str, start: int, stop: int) -> tuple[bytes, int] | None:
        """The bytes that the file has in this range, and its whole size. None if it does not exist."""

    def copy_from(self, uri: str, key: str, size: int, modified: float) -> bool:
        """Have the server copy the file at `uri`. False if it cannot, or knows none with this size and time there."""
        return False

    def read_json(self, key: str) -> Json:
        """The file's JSON object. Empty if the file is absent or half written."""
        with ignoring(ValueError):
            return dict(json.loads(self.read(key) or b""))
        return {}

    def keeps_old_versions(self) -> bool:
        """Whether deleted files go on taking space."""
        return False

    def check_create_once(self) -> None:
        """Refuse a store on which two writers could both win one journal slot."""
        self.create(".create-once", b"first")
        second = uuid.uuid4().bytes  # random, as a failed check may have left its own second value there
        if self.create(".create-once", second) or self.read(".create-once") == second:
            raise InputError(
                f"The storage at {self.uri} ignores conditional writes (create-if-absent): it overwrote a file "
                "that it had to refuse. A stale job could then damage a run. Use AWS S3, a current SeaweedFS or "
                "MinIO, or a shared folder."
            )
