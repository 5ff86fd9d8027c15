"""What a training function has written to its working folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ...checkpoint.writer import Files, files_in


class WorkingFolder:
    def artifacts(self) -> Files:
        return files_in(os.getcwd()) if self._is_its_own() else {}

    def some_new_names(self) -> list[str]:
        return list(islice(self._new_names(), 50))

    def _new_names(self) -> Iterator[str]:
        for parent, _, names in os.walk(".") if self._is_its_own() else ():
            yield from (Path(parent, name).as_posix() for name in names)

    def _is_its_own(self) -> bool:
        with suppress(FileNotFoundError):  # the function has deleted it
            return os.getcwd() != os.environ.get("XTRAIN_CODE_DIR")
        return False
