"""A task's `inputs`. A node keeps one copy of each, and links its files into working folders."""

import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from ...checkpoint.disk import MOVE_SCRATCH, describe_size
from ...checkpoint.ranges import download_file
from ...checkpoint.ref import CheckpointRef, is_in_a_run
from ...checkpoint.transfer import OnBytes, for_each_file
from ...run.arguments.spec import Spec
from ...run.errors import InputError, StorageError
from ...run.values import Json
from ..common.process import ACCESS, say
from ..common.scratch import HeldFolder, remove_if_free, scratch_root

KEPT_FOR = 7 * 24 * 3600
"""Seconds after its last use at which a node's copy is removed. It goes sooner if its space is needed."""

Busy = Callable[[str, int], AbstractContextManager[OnBytes]]


def check_inputs(spec: Spec) -> None:
    """Fail before any worker starts if an input does not exist."""
    for path, uri in spec.inputs.items():
        _list_input(path, uri)


class NodeInput:
    def __init__(self, path: str, uri: str) -> None:
        self._path = path
        self._uri = uri
        self._parent = scratch_root().with_name(f"{scratch_root().name}-inputs")
        self._parent.mkdir(mode=0o700, exist_ok=True)
        self._held = HeldFolder(self._parent / hashlib.sha256(uri.encode()).hexdigest()[:16])

    def place(self, working_folder: Path, busy: Busy) -> list[str]:
        """Returns the names that its files have in the working folder."""
        ref = _list_input(self._path, self._uri)
        names = {name: f"{self._path}/{name}" if name else self._path for name in ref.files}
        with (self._held.path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._fetch_changed_files(ref, busy)
            for name, target in names.items():
                _link(self._local(name), working_folder / target)
        for name in ref.folders:
            (working_folder / self._path / name).mkdir(parents=True, exist_ok=True)
        os.utime(self._held.path)
        return list(names.values())

    def close(self) -> None:
        if os.environ.get("XTRAIN_NODE_CACHE") == "0":
            self._held.close()
        else:
            self._held.release()

    def _fetch_changed_files(self, ref: CheckpointRef, busy: Busy) -> None:
        index_file = self._held.path / "index.json"
        index: Json = json.loads(index_file.read_text()) if index_file.exists() else {}
        for name in index.keys() - ref.files.keys():
            self._local(name).unlink(missing_ok=True)
            del index[name]
        changed = [name for name, about in ref.files.items() if index.get(name) != self._state(name, about)]
        size = sum(ref.files[name]["size"] for name in changed)
        self._make_room(size)
        if not changed:
            return
        say(f"Fetching the input {self._path}: {describe_size(size)} from {self._uri}")
        store = ACCESS.open(ref.uri)

        def fetch(name: str) -> None:
            about = ref.files[name]
            self._local(name).unlink(missing_ok=True)  # a training that still has a link to it keeps the old bytes
            download_file(store, about.get("stored", name), about, self._local(name), on_bytes)
            self._local(name).chmod(0o555)
            index[name] = self._state(name, about)

        try:
            with busy(f"Fetching the input {self._path}", size) as on_bytes:
                for_each_file(fetch, changed)
        finally:
            index_file.with_suffix(".new").write_text(json.dumps(index))
            index_file.with_suffix(".new").replace(index_file)

    def _state(self, name: str, about: Json) -> list[object]:
        """It changes if the file does in storage, or if training code writes to the node's copy."""
        try:
            local = self._local(name).stat()
        except FileNotFoundError:
            return []
        return [about.get("version") or about.get("sha256"), about["size"], local.st_size, local.st_mtime_ns]

    def _local(self, name: str) -> Path:
        return self._held.path / "files" / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]

    def _make_room(self, size: int) -> None:
        """Remove the copies that no training uses, the oldest first."""
        last_used = {entry.path: entry.stat().st_mtime for entry in os.scandir(self._parent)}
        for folder in sorted(last_used, key=last_used.__getitem__):
            if time.time() - last_used[folder] > KEPT_FOR or shutil.disk_usage(self._parent).free < 2 * size:
                remove_if_free(Path(folder))
        free = shutil.disk_usage(self._parent).free
        if free < size:
            raise StorageError(
                f"The input {self._path} needs {describe_size(size)} in {self._parent}, which has "
                f"{describe_size(free)} free. {MOVE_SCRATCH}"
            )


def _list_input(path: str, uri: str) -> CheckpointRef:
    """A run's checkpoint or artifacts come with checksums. An input that is one file has the name ""."""
    if is_in_a_run(uri):
        return CheckpointRef.find(uri, ACCESS).for_download(ACCESS)
    files: Json = {name: {"size": size, "version": text} for name, (size, text) in ACCESS.open(uri).versions().items()}
    if not files:
        raise InputError(f"inputs[{path!r}] names {uri}, where the cluster finds no file. Correct the URI.")
    if "" in files:
        parent, _, name = uri.rpartition("/")
        return CheckpointRef(parent or "/", {"": {**files[""], "stored": name}})
    ref = CheckpointRef(uri, files)
    ref.check_names()
    return ref


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir():
        raise InputError(f"An input is one file, and its path {target.name} is a folder. Name a file inside that.")
    if target.exists() and target.samefile(source):
        return
    draft = target.with_name(f".xtrain-{uuid.uuid4().hex}")
    if source.stat().st_dev == target.parent.stat().st_dev:
        os.link(source, draft)
    else:
        draft.symlink_to(source)
    draft.replace(target)
