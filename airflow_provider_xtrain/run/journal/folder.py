"""One generation of a run, as a folder in storage."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable

from ..errors import InputError
from ..logs import ignoring
from ..store import Access
from .journal import Journal, entry_key

_GENERATION = re.compile(r"gen-(\d+)")
_DELETION_NOTICE = re.compile(r"\.deleting-(\d+)-\w+")


class Run:
    def __init__(self, uri: str, access: Access) -> None:
        self.uri = uri
        self.access = access
        self.store = access.open(uri)
        self.journal = Journal(self.store)

    @classmethod
    def newest(cls, task_uri: str, access: Access) -> Run:
        """The task instance's open generation, which may have no entry yet."""
        matches = (_GENERATION.fullmatch(name) for name in access.open(task_uri).names())
        generation = max((int(match[1]) for match in matches if match), default=1)
        run = cls(f"{task_uri}/gen-{generation}", access)
        if run.journal.read().closed or run._may_yet_be_deleted():
            return run.successor()
        return run

    @classmethod
    def find(cls, uri: str, access: Access) -> Run:
        """The generation at a `run_uri`, or the newest one of a task instance's folder."""
        run = cls(uri, access)
        return run if run.exists() else cls.newest(uri, access)

    def exists(self) -> bool:
        if self.store.read(entry_key(1)) is None:
            return False
        with ignoring(InputError):  # a damaged journal is for the caller to report
            return not self.journal.state.deleted
        return True

    def successor(self) -> Run:
        run = Run(f"{self.task_uri}/gen-{self.generation + 1}", self.access)
        if run._may_yet_be_deleted():
            return run.successor()
        return run

    @property
    def task_uri(self) -> str:
        """The folder that holds all generations."""
        return self.uri.rpartition("/")[0]

    @property
    def generation(self) -> int:
        return int(self.uri.rpartition("-")[2])

    def _may_yet_be_deleted(self) -> bool:
        """Whether the generation is empty, while the deletion of an earlier run in its place has not ended."""
        # The journal is read first. A deletion that announces itself after that finds no run of its own to delete.
        if self.journal.read().length:
            return False
        notices = (_DELETION_NOTICE.fullmatch(name) for name in self.access.open(self.task_uri).names())
        return any(int(notice[1]) >= self.generation for notice in notices if notice)

    def checkpoint_folders(self, attempts: Iterable[int]) -> dict[str, int]:
        """The path of every checkpoint folder of these attempts, committed or not, with its attempt."""
        parents = {attempt_path(number, "checkpoints"): number for number in attempts}
        return {f"{parent}/{name}": number for parent, number in parents.items() for name in self.store.names(parent)}

    def uri_of(self, path: str) -> str:
        return f"{self.uri}/{path}"


def new_deletion_notice(highest_generation: int) -> str:
    """The name of a file beside the generations. While it exists, no new run takes a number up to the given one."""
    return f".deleting-{highest_generation}-{uuid.uuid4().hex}"


def attempt_path(attempt: int, name: str) -> str:
    """Attempts never share a folder, so a stale job cannot overwrite a live one's files."""
    return f"attempts/{attempt}/{name}"


def block_hashes_path(checkpoint: str) -> str | None:
    """The folder with the block hashes of a checkpoint's large files. It takes a path in a run, or a URI."""
    found = re.fullmatch(r"(.*attempts/\d+)/checkpoints/([^/]+)", checkpoint)
    return f"{found[1]}/block-hashes/{found[2]}" if found else None


def shared_files_path(checkpoint: str) -> str:
    """The folder for the files that a script's checkpoint uploads and later checkpoints may refer to."""
    return checkpoint.replace("/checkpoints/", "/files/", 1)


def is_shared_file(path: str) -> bool:
    return re.fullmatch(r"attempts/\d+/files/[^/]+/[^/]+", path) is not None


def checkpoint_that_stored(path: str) -> str:
    """The path of the checkpoint that put a file in its own folder, or among the shared files."""
    _, attempt, _, name, _ = path.split("/", 4)
    return attempt_path(int(attempt), f"checkpoints/{name}")


def trial_of(checkpoint: str) -> str:
    """Reads the trial's id from a checkpoint's name, which is that id, if any, then a number and a random part."""
    name = checkpoint.rpartition("/")[2]
    return "-".join(name.split("-")[:-2])
