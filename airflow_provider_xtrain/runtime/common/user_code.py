"""Importing the user's code on the cluster."""

import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

from ...run.errors import InputError, suggest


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
            f"{argument} {path!r}: the cluster has no module {module_name!r}. {_module_advice(module_name)}"
        ) from None
    for name in attribute.split("."):
        if not hasattr(found, name):
            known = (key for key, value in vars(found).items() if callable(value) and not key.startswith("_"))
            raise InputError(f"{argument} {path!r}: {module_name} has no {name!r}. {suggest(name, known)}")
        found = getattr(found, name)
    return found


def _module_advice(module_name: str) -> str:
    if not (folder := os.environ.get("XTRAIN_CODE_DIR")):
        return "Set code_dir to the folder that holds it."
    files = (path.relative_to(folder).with_suffix("") for path in Path(folder).rglob("*.py"))
    return f"It is looked for in code_dir. {suggest(module_name, ('.'.join(path.parts) for path in files))}"
