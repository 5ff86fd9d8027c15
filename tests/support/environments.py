"""Virtual environments: linked to this one's packages less some, or new.

New ones are kept in XTRAIN_ENVS, by default xtrain-envs in the temporary folder.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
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
    Path(folder, "bin", "uv").symlink_to(Path(sysconfig.get_path("scripts"), "uv"))
    return str(Path(folder, "bin", "python"))


def kept(name, requirements, base=sys.executable):
    """The Python of an environment that is filled from the package index, and again when its requirements change."""

    def build(folder):
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        pip_install(folder / "bin/python", *requirements)

    return _kept(name, requirements, build)


def kept_beside_this_one(name, requirement, instead_of):
    """With this environment's packages but one."""

    def build(folder):
        shutil.rmtree(folder, ignore_errors=True)
        pip_install(python_without(folder, [instead_of]), "--no-deps", requirement)

    return _kept(name, [sys.prefix, requirement], build)


def pip_install(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True, cwd=ROOT)


def _kept(name, recipe, build):
    folder = Path(os.environ.get("XTRAIN_ENVS") or Path(tempfile.gettempdir(), "xtrain-envs"), name).absolute()
    stamp, recipe = folder / "built-from.txt", "\n".join(map(str, recipe))
    if not stamp.exists() or stamp.read_text() != recipe:
        build(folder)
        stamp.write_text(recipe)
    return str(folder / "bin/python")
