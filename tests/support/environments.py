"""Virtual environments: linked to this one's packages less some, or new."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.docs import ROOT


def python_without(folder, absent):
    venv.create(folder, symlinks=True)
    theirs = next(Path(folder).glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        parts = entry.name.lower().replace(".", "-").split("-")[0]
        if not any(parts == name or parts.startswith(f"{name}_") or parts.endswith(f"_{name}") for name in absent):
            (theirs / entry.name).symlink_to(entry)
    return str(Path(folder, "bin", "python"))


def throwaway(folder, *requirements, python=sys.executable, pinned=True):
    """A new environment, filled from the package index. Returns its Python."""
    subprocess.run([python, "-m", "venv", folder], check=True)
    pins = ["--constraint", ROOT / "constraints.txt"] if pinned else []
    subprocess.run([Path(folder, "bin/pip"), "install", "--quiet", *pins, *requirements], check=True)
    return str(Path(folder, "bin", "python"))
