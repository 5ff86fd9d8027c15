"""Virtual environments that link to this one's packages, less some."""

import sysconfig
import venv
from pathlib import Path


def python_without(folder, absent):
    venv.create(folder, symlinks=True)
    theirs = next(Path(folder).glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        parts = entry.name.lower().replace(".", "-").split("-")[0]
        if not any(parts == name or parts.startswith(f"{name}_") or parts.endswith(f"_{name}") for name in absent):
            (theirs / entry.name).symlink_to(entry)
    return str(Path(folder, "bin", "python"))
