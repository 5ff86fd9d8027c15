"""Checks for the arguments that describe a script and its working folder.

Each takes a value and its name, as those in checks.py do.
"""

import glob
import os
import re
import reprlib
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from ..errors import InputError
from .checks import checkpoint_uri, dict_of, names, text

MAX_COMMAND_LENGTH = 100_000


def script(value: Any, name: str) -> str:
    """Accepts a path, or `-m package.module`."""
    given = text(value, name)
    module = re.fullmatch(r"-m\s+(\w+(\.\w+)*)", given)
    if module:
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
        example = ["--lr", "0.1"]
        if isinstance(value, str) and not re.search(r"""['"\\]""", value):
            example = shlex.split(value)
        raise InputError(f"{name} must be a list, such as {reprlib.repr(example)}, as no shell splits it.")
    for place, word in enumerate(value or ()):
        if not isinstance(word, (str, int, float, os.PathLike)) or "\0" in str(word):
            raise InputError(f"{name}[{place}] must be text or a number, not {reprlib.repr(word)}.")
    words = [str(word) for word in value or ()]
    if sum(len(word) + 1 for word in words) > MAX_COMMAND_LENGTH:
        raise InputError(f"{name} exceeds {MAX_COMMAND_LENGTH:,} characters. Put long values in a file in code_dir.")
    return words


def path_inside(value: Any, name: str) -> str:
    """Accepts a relative path or pattern that stays inside its folder."""
    path = _path(value, name)
    if path.is_absolute():
        raise InputError(f"{name} must be a relative path such as 'out/model', not {str(value)!r}.")
    return str(path)


def checkpoint_glob(value: Any, name: str) -> str:
    pattern = _path(value, name)
    if "**" in str(pattern):
        raise InputError(f"{name} cannot have `**`. It names each checkpoint's own folder or file: 'out/checkpoint-*'.")
    if pattern.is_absolute() and len(fixed_folder(str(pattern)).parts) < 3:
        raise InputError(
            f"The folder of an absolute {name} is committed, so it must be the script's own, as in "
            f"'/scratch/out/checkpoint-*'. {str(value)!r} would commit {fixed_folder(str(pattern))}."
        )
    return str(pattern)


def fixed_folder(pattern: str) -> PurePosixPath:
    """The deepest folder that holds all matches of a pattern."""
    return next(folder for folder in PurePosixPath(pattern).parents if not glob.has_magic(str(folder)))


def exclude(value: Any, name: str) -> list[str]:
    return [str(_path(pattern, name)) for pattern in names(value, name)]


def inputs(value: Any, name: str) -> dict[str, str]:
    """Returns each path in the working folder, with the URI that fills it."""
    if not isinstance(value, (Mapping, type(None))):
        raise InputError(f"{name} must be a dict such as {{'data': 's3://bucket/data'}}, not {reprlib.repr(value)}.")
    uris = {}
    for path, source in (value or {}).items():
        where = f"{name}[{path!r}]"
        if isinstance(source, Mapping) and not source.get("checkpoint") and source.get("artifacts"):
            source = source["artifacts"]
        uris[path_inside(path, f"The path of {where}")] = checkpoint_uri(source, where)
    for path in uris:
        for outer in map(str, PurePosixPath(path).parents):
            if outer in uris:
                raise InputError(f"{name} has {path!r} inside {outer!r}. Give each input a path of its own.")
    return uris


def _metric_pattern(value: Any, name: str) -> str:
    text(value, name)  # not stripped, as a space at its end is part of the pattern
    try:
        pattern = re.compile(str(value))
    except re.error as error:
        raise InputError(f"{name} is not a regular expression: {error}.") from None
    value_groups = pattern.groups - ("step" in pattern.groupindex)
    if value_groups != 1:
        raise InputError(
            f"{name} must have one group, around the value, as in r'val loss (\\S+)'. Write any other as (?:...)."
        )
    return pattern.pattern


metric_patterns = dict_of(_metric_pattern)


def _path(value: Any, name: str) -> PurePosixPath:
    path = PurePosixPath(text(value, name))
    if not path.name or ".." in path.parts or re.search(r"^~|://|\\", str(value)):
        raise InputError(
            f"{name} must be a path with `/` and without `..` or `~`, not {str(value)!r}. A relative path starts at "
            "the working folder."
        )
    return path
