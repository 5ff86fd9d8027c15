"""What is declared about other releases, tried in throwaway environments."""

import shutil
import subprocess

import pytest

from airflow_provider_xtrain.launch.local_ray import LocalRay
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.store import Access
from tests.support.docs import ROOT
from tests.support.environments import throwaway
from tests.support.trainings import Training

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("version", ["3.1", "3.2"])
def test_older_airflow_never_tells_a_trigger_that_its_task_was_killed(version, tmp_path):
    """Which is why it is not supported: marking a deferred task failed would leave its job running."""
    python = throwaway(tmp_path / "env", f"apache-airflow-core=={version}.*", pinned=False)
    check = "from airflow.triggers.base import BaseTrigger; print(hasattr(BaseTrigger, 'on_kill'))"

    assert subprocess.check_output([python, "-c", check], text=True).split()[-1] == "False"


@pytest.mark.parametrize("version", ["2.51", "2.56", "2.60"])
def test_older_ray_is_refused_before_anything_is_stored(version, tmp_path):
    python = throwaway(tmp_path / "env", f"ray[default]=={version}.*", pinned=False)
    with LocalRay(tmp_path / "ray", python=python) as ray:
        if version == "2.51":  # it has no token auth
            ray.jobs._headers = {}
        task = Training(ray, str(tmp_path / "runs"), Access(), tmp_path, entrypoint="counting:train")
        with pytest.raises(InputError, match=f"runs Ray {version}.*Upgrade the cluster"):
            task.start()

    assert task.state.attempts == []


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.13"])
def test_a_task_fails_once_and_resumes_on_another_python(version, tmp_path):
    if not (base := shutil.which(f"python{version}")):
        pytest.skip(f"python{version} is not on PATH")
    python = throwaway(tmp_path / "env", f"{ROOT}[ray]", "pytest", "pytest-timeout", python=base, pinned=False)
    tests = ["tests/local", *(f"tests/unit/test_{name}.py" for name in ("search", "sensors", "checkpointing"))]

    assert subprocess.run([python, "-m", "pytest", "-q", *tests], cwd=ROOT).returncode == 0
