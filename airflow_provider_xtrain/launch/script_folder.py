"""Which folder is shipped with a script."""

import os
from pathlib import Path

from ..run.errors import InputError, suggest


def locate_script(script: str, code_dir: Path | None, start: Path) -> tuple[str, Path | None]:
    """The script as the cluster finds it, and the folder to ship. Without a `code_dir`, a path begins at `start`."""
    if script.startswith("-m "):
        top = start / script.removeprefix("-m ").partition(".")[0]
        is_here = top.is_dir() or top.with_suffix(".py").is_file()
        if code_dir is None and is_here:
            return script, start
        return script, code_dir
    file = Path(os.path.abspath((code_dir or start) / Path(script).expanduser()))
    folder = Path(os.path.abspath(code_dir or file.parent))
    if file.is_file() and file.is_relative_to(folder):
        return file.relative_to(folder).as_posix(), folder
    if os.path.isabs(script):  # in the cluster's image
        return script, code_dir
    if file.is_file():
        raise InputError(f"The script {file} is outside code_dir {folder}. Set code_dir to a folder that holds it.")
    near = suggest(file.name, sorted(path.name for path in file.parent.glob("*.py")))
    raise InputError(f"There is no script {file}. Its path starts at {code_dir or start}. {near}")
