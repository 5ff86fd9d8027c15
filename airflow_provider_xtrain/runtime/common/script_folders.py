"""Where scripts' working folders are on a node, and which workers have each.

A run's folder has the same path in all its attempts, so a stale attempt's script may still be writing to it. Workers
that take a folder over end that script first.
"""

import fcntl
import json
import os
import shutil
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ...run.errors import FencedError
from ...run.logs import ignoring
from ...run.values import Json
from .scratch import Scratch, job_scratch_name, scratch_root
from .usage import stat_fields


def default_path(run_id: str, trial: str) -> Path:
    name = f"{run_id[:12]}-{trial}" if trial else run_id[:12]
    return _parent_in(scratch_root()) / name / "work"


class ScriptFolder:
    def __init__(self, path: Path, attempt: int, group_id: str) -> None:
        self.path = path
        self._group_id = group_id
        with _locked(path.parent.parent):
            self._held = Scratch(path.parent.name, path.parent.parent)
            owner = _read_owner(path.parent)
            if owner["attempt"] > attempt:
                self._held.release()
                raise FencedError(f"Attempt {attempt} was replaced, and attempt {owner['attempt']} has its folder.")
            self.is_mine: bool = owner["group"] != group_id
            """Whether this rank fills the folder and looks for saves in it. One rank on each node does."""
            if self.is_mine:
                _end_scripts(owner)
                _write_owner(path.parent, {"attempt": attempt, "group": group_id, "scripts": []})
                path.mkdir(exist_ok=True)

    def add_script(self, pid: int) -> None:
        """Record a script, which leads its own process group, so that later workers can end it."""
        with _locked(self.path.parent.parent):
            owner = _read_owner(self.path.parent)
            if owner["group"] != self._group_id:
                raise FencedError("These workers were replaced.")
            owner["scripts"].append([pid, _start_time(pid)])
            _write_owner(self.path.parent, owner)

    def close(self, keep: bool) -> None:
        """With `keep`, a restart on this node need not fetch the files again."""
        if keep:
            self._held.release()
        else:
            self._held.close()


def remove_job_files(run_id: str, attempt: int, other_roots: Collection[Path] = ()) -> None:
    """At a job's end, remove its scratch folder, and its scripts' folders unless a later attempt has taken them over.

    `other_roots` are the scratch roots of other nodes, whose paths may be in use here too.
    """
    for root in {scratch_root(), *other_roots}:
        shutil.rmtree(root / job_scratch_name(run_id, attempt), ignore_errors=True)
        for folder in list(_parent_in(root).glob(f"{run_id[:12]}*")):
            with _locked(folder.parent):
                owner = _read_owner(folder)
                if owner["attempt"] <= attempt:
                    _end_scripts(owner)
                    shutil.rmtree(folder, ignore_errors=True)


def _parent_in(root: Path) -> Path:
    """The folder for scripts. It is beside the scratch root, where new processes remove folders that nobody holds."""
    return root.resolve().with_name(f"{root.name}-scripts")


@contextmanager
def _locked(parent: Path) -> Iterator[None]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not unlock it if the process has forked meanwhile
        os.close(descriptor)


def _read_owner(folder: Path) -> Json:
    with ignoring(FileNotFoundError, ValueError):
        return dict(json.loads((folder / "owner.json").read_text()))
    return {"attempt": 0, "group": "", "scripts": []}


def _write_owner(folder: Path, owner: Json) -> None:
    (folder / "owner.json").write_text(json.dumps(owner))


def _end_scripts(owner: Json) -> None:
    for pid, started in owner["scripts"]:
        # With another start time, the id now belongs to another process. With none, the script's children may be left.
        if started is not None and _start_time(pid) in (started, None):
            with ignoring(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)


def _start_time(pid: int) -> str | None:
    with ignoring(OSError):
        return stat_fields(f"/proc/{pid}")[19]
    return None
