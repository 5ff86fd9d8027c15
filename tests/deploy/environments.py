"""The two images' Python environments, from the Dockerfiles' requirement files.

`python -m tests.deploy.environments` builds them ahead of the tests, which then need no network.
"""

from tests.support.docs import ROOT
from tests.support.environments import kept, pip_install


def airflow_python():
    """With the package as the checkout has it now, installed as a copy."""
    python = _environment("airflow", "hatchling")
    pip_install(python, "--no-build-isolation", "--constraint=constraints.txt", ROOT)  # pip installs a folder anew
    return python


def ray_python():
    return _environment("ray")


def _environment(name, *more):
    requirements = [f"--requirement=docker/{name}-requirements.txt", "--constraint=constraints.txt", *more]
    python = kept(name, requirements)
    pip_install(python, *requirements)  # quick when it is all there, and follows changes to the two files
    return python


if __name__ == "__main__":
    print(airflow_python(), ray_python(), sep="\n")
