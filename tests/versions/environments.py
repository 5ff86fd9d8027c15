"""The other releases that are tried. `python -m tests.versions.environments` builds them ahead of the tests."""

import shutil
import subprocess
import sys

from tests.support.environments import kept, kept_beside_this_one

COMBINATIONS = [("3.10", "3.1", "2.58"), ("3.12", "3.2", "2.59"), ("3.13", "3.3", "2.60")]
"""Python, Airflow and Ray. With the pinned three, each declared release is in one."""

OF_ITS_TIME = {"3.2": ["cadwyn<7.1", "fastapi<0.137", "pydantic<2.14", "sqlalchemy<2.1"]}
"""Without these, that Airflow's own API server does not start."""

OLDEST_RAY = "2.58"
REFUSED_RAYS = ["2.51", "2.57"]


def combination(python, airflow, ray):
    """It has no torch. None if that Python is not on PATH."""
    base = shutil.which(f"python{python}")
    if base is None or subprocess.run([base, "--version"], capture_output=True).returncode:
        return None
    wanted = [f"apache-airflow=={airflow}.*", f"ray[default,train,tune]=={ray}.*", "pytest", "pytest-timeout"]
    return kept(f"python-{python}", [*wanted, *OF_ITS_TIME.get(airflow, []), "--editable=.[amazon,optuna]"], base)


def with_ray(version):
    return kept_beside_this_one(f"ray-{version}", f"ray=={version}.*", instead_of="ray")


if __name__ == "__main__":
    for versions in COMBINATIONS:
        combination(*versions) or print(f"python{versions[0]} is not on PATH.", file=sys.stderr)
    for version in (OLDEST_RAY, *REFUSED_RAYS):
        with_ray(version)
