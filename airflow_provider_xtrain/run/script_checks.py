"""Checks for the arguments that describe a script. Each takes a value and its name, as those in checks.py do."""

import os
import re
import reprlib
import shlex
from pathlib import PurePosixPath
from typing import Any

from .checks import text
from .errors import InputError

MAX_COMMAND_LENGTH = 100_000
CHECKPOINT_PLACEHOLDER = "{checkpoint}"


def script(value: Any, name: str) -> str:
    """A path, or `-m package.module`."""
    given = text(os.fspath(value) if isinstance(value, os.PathLike) else value, name)
    if module := re.fullmatch(r"-m\s+(\w+(\.\w+)*)", given):
        return f"-m {module[1]}"
    if re.match(r"-|(python[\d.]*|torchrun|accelerate|deepspeed)\s", given) or re.search(r"\.py\s|\s--\w", given):
        raise InputError(
            f"{name} must be one path such as 'train.py', or '-m package.module', not {given!r}. "
            "Its options go in `args`, and num_workers replaces the launcher."
        )
    if given.endswith((".sh", ".ipynb")) or re.search(r"\.py:\w+$|^[\w.]+:\w+$", given):
        raise InputError(f"{name} must be a Python file, not {given!r}. A function is named by `entrypoint`.")
    return str(PurePosixPath(given))


def command_line(value: Any, name: str) -> list[str]:
    if not isinstance(value, (list, tuple, type(None))):
        words = (
            shlex.split(value) if isinstance(value, str) and not re.search(r"""['"\\]""", value) else ["--lr", "0.1"]
        )
        raise InputError(f"{name} must be a list, such as {reprlib.repr(words)}, as no shell splits it.")
    for place, word in enumerate(value or ()):
        if not isinstance(word, (str, int, float, os.PathLike)) or "\0" in str(word):
            raise InputError(f"{name}[{place}] must be text or a number, not {reprlib.repr(word)}.")
    words = [str(word) for word in value or ()]
    if sum(len(word) + 1 for word in words) > MAX_COMMAND_LENGTH:
        raise InputError(f"{name} exceeds {MAX_COMMAND_LENGTH:,} characters. Put long values in a file in code_dir.")
    return words


def path_inside(value: Any, name: str) -> str:
    """A relative path or pattern that stays inside its folder."""
    path = PurePosixPath(text(os.fspath(value) if isinstance(value, os.PathLike) else value, name))
    if path.is_absolute() or not path.parts or ".." in path.parts or re.search(r"^~|://|\\", str(value)):
        raise InputError(
            f"{name} must be a relative path with `/` and without `..`, not {str(value)!r}. Give the script a relative "
            "output folder such as 'out'. TMPDIR on the nodes chooses the disk that it is on."
        )
    return str(path)


def checkpoint_glob(value: Any, name: str) -> str:
    if "**" in (pattern := path_inside(value, name)):
        raise InputError(f"{name} cannot have `**`. It names each checkpoint's own folder or file: 'out/checkpoint-*'.")
    return pattern
