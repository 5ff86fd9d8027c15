"""Builds the two images' Python environments as virtual environments, from the Dockerfiles' requirement files.

    python -m tests.deploy.environments

They are kept in XTRAIN_ENVS (default: xtrain-envs in the temporary folder), and built again when a list changes.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "constraints.txt"


def airflow_python():
    """With the package as the checkout has it now, installed as a copy."""
    python = _environment("airflow")
    _install(python, "hatchling")  # kept, so that later runs need no network
    _install(python, "--no-build-isolation", ROOT)  # pip always installs a folder anew
    return python


def ray_python():
    return _environment("ray")


def _environment(name):
    folder = Path(os.environ.get("XTRAIN_ENVS") or Path(tempfile.gettempdir(), "xtrain-envs"), name).absolute()
    python, stamp = str(folder / "bin/python"), folder / "built-from.txt"
    requirements = ROOT / "docker" / f"{name}-requirements.txt"
    recipe = f"{sys.version}\n{requirements.read_text()}"
    if not stamp.exists() or stamp.read_text() != recipe:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    _install(python, "--requirement", requirements)  # quick when it is all there, and follows the constraints
    stamp.write_text(recipe)
    return python


def _install(python, *arguments):
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS, *arguments], check=True)


if __name__ == "__main__":
    print(airflow_python(), ray_python(), sep="\n")
