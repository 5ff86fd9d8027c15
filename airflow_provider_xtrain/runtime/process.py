"""What each of our processes on the cluster needs: storage, scratch space, and the user's code."""

from __future__ import annotations

import fcntl
import importlib
import logging
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..run.errors import InputError, suggest
from ..run.store import Access

ACCESS = Access(patience=900)
"""A job waits out a longer outage than Airflow does: a try is cheap, and a restart is not."""


def say(message: str) -> None:
    print(f"[xtrain] {message}\n", end="", flush=True)  # in one write, as other threads print too


def prepare_for_user_code() -> None:
    logging.getLogger("botocore").setLevel("WARNING")  # Ray Train shows every library's INFO lines
    if home := os.environ.get("XTRAIN_REAL_HOME"):  # a local Ray runs with a HOME of its own
        os.environ["HOME"] = home
    if shipped := next((path for path in sys.path if "working_dir_files" in path), None):
        os.environ["XTRAIN_CODE_DIR"] = shipped


def load(path: str, argument: str) -> Any:
    """Import `module:name`. A name that does not exist is bad input; an import that raises is the user's error."""
    module_name, _, attribute = path.partition(":")
    try:
        found = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{module_name} imports {error.name!r}, which the cluster lacks. "
                "Add it to code_dir, to runtime_env={'pip': [...]}, or to the cluster's image."
            ) from error
        raise InputError(
            f"{argument} {path!r}: the cluster has no module {module_name!r}. {_offer(module_name)}"
        ) from None
    for name in attribute.split("."):
        if not hasattr(found, name):
            known = (key for key, value in vars(found).items() if callable(value) and not key.startswith("_"))
            raise InputError(f"{argument} {path!r}: {module_name} has no {name!r}. {suggest(name, known)}")
        found = getattr(found, name)
    return found


def _offer(module_name: str) -> str:
    if not (folder := os.environ.get("XTRAIN_CODE_DIR")):
        return "Set code_dir to the folder that holds it."
    files = (path.relative_to(folder).with_suffix("") for path in Path(folder).rglob("*.py"))
    return f"It is looked for in code_dir. {suggest(module_name, ('.'.join(path.parts) for path in files))}"


class Scratch:
    """A local folder that lasts while any process holds it. What a killed process left, a later one removes."""

    def __init__(self, name: str) -> None:
        root = Path(tempfile.gettempdir(), f"xtrain-{os.getuid()}")
        root.mkdir(mode=0o700, exist_ok=True)
        for other in root.iterdir():
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > 5:  # a newer one may be about to be held
                    _remove_if_free(other)
        self.path = root / name
        self.path.mkdir(exist_ok=True)
        self._held = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._held, fcntl.LOCK_SH)

    def close(self) -> None:
        fcntl.flock(self._held, fcntl.LOCK_UN)
        os.close(self._held)
        with suppress(OSError):
            _remove_if_free(self.path)


def _remove_if_free(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)
