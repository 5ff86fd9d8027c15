"""What a training function has written to its working folder."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ...checkpoint.writer import Files, files_named


class WorkingFolder:
    def __init__(self) -> None:
        self.path: Path | None = None
        """Where the function starts. It may change to another folder, which is then not its own."""
        self.inputs: set[str] = set()
        """The names of the files that `inputs` has put there."""
        self.upload_artifacts: Callable[[], None] | None = None
        """Replaces the upload of `artifacts` for a script, whose files are mostly in storage already."""

    def artifacts(self) -> Files:
        """Links are left out, as they may lead out of the folder."""
        if self.path is None:
            return {}
        paths = {name: self.path / name for name in self._new_names()}
        names = [name for name, path in paths.items() if path.is_file() and not path.is_symlink()]
        return files_named(self.path, names)

    def some_new_names(self) -> list[str]:
        return list(islice(self._new_names(), 50))

    def _new_names(self) -> Iterator[str]:
        if self.path is None or str(self.path) == os.environ.get("XTRAIN_CODE_DIR"):
            return
        for parent, _, names in os.walk(self.path):
            paths = (Path(parent, name).relative_to(self.path).as_posix() for name in names)
            yield from (path for path in paths if path not in self.inputs)
