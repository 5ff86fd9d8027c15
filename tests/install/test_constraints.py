"""The wheel beside Airflow's pinned packages, as under the constraints file of Airflow or of a managed service."""

import os
import subprocess
import venv

import pytest

from tests.support.docs import ROOT
from tests.support.environments import pip_install

OLDEST = "apache-airflow==3.1.8\napache-airflow-providers-common-compat==1.14.1\n"
NEWEST = (ROOT / "constraints.txt").read_text()
MODULES = ["operators", "decorators", "sensors", "hooks", "links", "triggers", "ui.plugin", "ui.app", "ui.releasing"]


@pytest.mark.parametrize("pins", [OLDEST, NEWEST], ids=["oldest", "newest"])
def test_the_wheel_installs_and_imports(wheel, pins, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    constraints = tmp_path / "constraints.txt"
    constraints.write_text(pins)
    python = tmp_path / "env/bin/python"
    pip_install(python, "--no-compile", "--constraint", constraints, wheel)

    imports = "\n".join(f"import airflow_provider_xtrain.{name}" for name in MODULES)
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path / "home")}
    assert subprocess.run([python, "-c", imports], cwd=tmp_path, env=env).returncode == 0
