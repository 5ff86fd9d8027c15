"""Has the node's fork server start a script, if the script cannot tell that torch was imported before it began."""

import ast
import logging
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from .messages import CannotForkError, Channel, ForkedProcess, socket_address

log = logging.getLogger(__name__)

_IMPORT_TORCH = {"torch", "torchvision", "accelerate", "lightning", "pytorch_lightning"}
"""Packages that import torch."""
_CHANGE_NOTHING = {*sys.stdlib_module_names, "numpy"}
"""Packages whose import has no effect on that of torch."""

_server_folder: str | None = None


def remember_server(folder: str) -> None:
    """Call this in a worker that was forked. `folder` has the server's socket."""
    global _server_folder
    _server_folder = folder


def fork_script(
    script: str, module: str, folder: str, variables: Mapping[str, str], streams: list[int]
) -> ForkedProcess | None:
    """Run `module`, which runs the script. None if it must start as a new Python process."""
    if not _server_folder or not begins_by_importing_torch(script, Path(folder)):
        return None
    channel = Channel(socket.socket(socket.AF_UNIX))
    try:
        with socket_address(_server_folder) as address:
            channel.socket.connect(address)
        return ForkedProcess(channel, {"module": module, "cwd": folder, "variables": dict(variables)}, streams)
    except (OSError, CannotForkError) as error:
        log.debug("The fork server did not start the script: %r", error)
        channel.close()
        return None


def begins_by_importing_torch(script: str, code_dir: Path) -> bool:
    """Whether torch is imported before any code that could set a variable for it, such as OMP_NUM_THREADS."""
    file = code_dir / script
    try:
        source = file.read_bytes()
        statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError) as error:  # also for `-m package.module`, whose package runs first
        log.debug("The script is not forked, as its source cannot be read: %s", error)
        return False
    if b'"TORCH' in source or b"'TORCH" in source:  # torch's compiler is imported too, and reads such variables
        return False
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        for package in _imported_by(statement):
            is_shipped = any(
                (folder / package).is_dir() or (folder / f"{package}.py").exists() for folder in (file.parent, code_dir)
            )
            if is_shipped or package not in _IMPORT_TORCH | _CHANGE_NOTHING:
                return False
            if package in _IMPORT_TORCH:
                return not _hides_a_loaded_module(file.parent)
    return False


def _imported_by(statement: ast.stmt) -> list[str]:
    """The top-level packages that a statement imports. A statement that is no import gives an empty name."""
    if isinstance(statement, ast.Import):
        return [alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [(statement.module or "").partition(".")[0]]
    return [""]


def _hides_a_loaded_module(folder: Path) -> bool:
    """Whether a file is named like a library that the fork server has imported, which the script would get instead."""
    files = [*folder.glob("*.py"), *(file.parent for file in folder.glob("*/__init__.py"))]
    return any(file.stem in sys.modules and file.stem not in ("__main__", "__init__") for file in files)
