"""A script's working folder on one node: a copy of its code, its last checkpoint, and whatever it writes."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...checkpoint.disk import MOVE_SCRATCH, require_space
from ...checkpoint.reader import CheckpointReader
from ...checkpoint.transfer import OnBytes
from ...checkpoint.writer import Files, files_named
from ...run.script_checks import path_inside
from ...run.spec import Spec
from ..common.scratch import Scratch, remove_if_free
from ..worker.working_folder import WorkingFolder
from .matches import Matches, Signature, remove, signature_of

ORIGIN_FILE = ".xtrain-origin.json"
"""In each checkpoint: where the script wrote it, and whether it was one file."""
WARM_START = "resume_from_checkpoint"


class ScriptFolder(WorkingFolder):
    """Each start of the workers has a new one, at the same path on every node."""

    def __init__(self, spec: Spec, job_scratch: Path, group_id: str) -> None:
        self._scratch = Scratch(group_id, job_scratch / "scripts")
        self.scratch = self._scratch.path.resolve()
        self.path = self.scratch / "work"
        self.matches = (
            Matches(self.path, spec.checkpoint_glob, spec.checkpoint_marker, self.scratch)
            if spec.checkpoint_glob
            else None
        )
        self.is_mine = False
        """Of the ranks that share the folder, one fills it and looks for checkpoints in it."""
        with suppress(FileExistsError):
            self.path.mkdir()
            self.is_mine = True

    def copy_code(self, code_dir: str | None) -> None:
        for earlier in self._scratch.path.parent.iterdir():
            remove_if_free(earlier)
        if code_dir:
            shutil.copytree(code_dir, self.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        for path in self.matches.on_disk() if self.matches else ():  # from a run on the user's own machine
            remove(self.path / path)
        (self.scratch / "code.json").write_text(json.dumps(signature_of(self.path)))

    def restore(self, reader: CheckpointReader, on_bytes: OnBytes) -> None:
        """Copy a checkpoint that has been fetched. The script may write to the copy."""
        path, is_file = origin_of(reader)
        source, target = reader.folder, self.path / path
        require_space(self.path, sum(reader.sizes.values()), MOVE_SCRATCH)

        def copy(file: str, to: str) -> None:
            on_bytes(os.path.getsize(shutil.copyfile(file, to)))

        target.parent.mkdir(parents=True, exist_ok=True)
        if is_file:
            copy(str(source / target.name), str(target))
        else:
            ignore = shutil.ignore_patterns(ORIGIN_FILE)
            shutil.copytree(source, target, ignore=ignore, copy_function=copy, dirs_exist_ok=True)
        if self.matches:
            self.matches.pass_over([path])

    def artifacts(self) -> Files:
        return files_named(self.path, self._new_names())

    def _new_names(self) -> Iterator[str]:
        """Without the code and the checkpoints."""
        listing = self.scratch / "code.json"
        code: Signature = json.loads(listing.read_text()) if listing.exists() else {}
        for name, about in signature_of(self.path).items():
            match = self.matches and self.matches.match_at(str(self.path / name))
            lacks_marker = (
                self.matches and self.matches.marker and not (self.path / str(match) / self.matches.marker).exists()
            )
            is_checkpoint = (match and not lacks_marker) or name.startswith(f"{WARM_START}/")
            if not is_checkpoint and tuple(code.get(name, ())) != about and "__pycache__/" not in name:
                yield name


def record_origin(checkpoint: Path, path: str, is_file: bool) -> None:
    (checkpoint / ORIGIN_FILE).write_text(json.dumps({"path": path, "is_file": is_file}))


def origin_of(reader: CheckpointReader) -> tuple[str, bool]:
    """Where a checkpoint is put back, and whether it is one file."""
    if ORIGIN_FILE not in reader.sizes:
        return WARM_START, False
    origin = json.loads(reader.file(ORIGIN_FILE).read_text())
    return path_inside(origin["path"], f"The path in the checkpoint's {ORIGIN_FILE}"), origin["is_file"]
