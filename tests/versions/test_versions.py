"""What is declared about other releases. Tests from the other suites run in environments that have them."""

import subprocess

import pytest

from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.store import Access
from tests.support.docs import ROOT
from tests.support.trainings import Training
from tests.versions.environments import COMBINATIONS, OLDEST_RAY, REFUSED_RAYS, combination, with_ray

pytestmark = pytest.mark.timeout(1800)


def passes(python, tests):
    """`tests` has a word from the name of each, by file."""
    names = " or ".join(f"({file.rpartition('/')[2]} and ({wanted}))" for file, wanted in tests.items())
    command = [python, "-m", "pytest", "-v", "--tb=short", "-k", names, *(f"tests/{file}" for file in tests)]
    return subprocess.run(command, cwd=ROOT).returncode == 0


@pytest.mark.parametrize(("python", "airflow", "ray"), COMBINATIONS)
def test_tasks_resume_stop_and_survive_a_triggerer_restart(python, airflow, ray):
    tests = {
        "unit/test_operator.py": "not connection_form" if airflow < "3.3" else "test",
        "unit/test_sensors.py": "test",
        "unit/test_decorator.py": "test",
        "local/test_forkserver.py": "ids_of_their_own",
        "cluster/test_sweeps.py": "fail_fast",
        "e2e/test_retries.py": "clearing or button",
        "faults/test_stopping.py": "marking or evicted" if airflow < "3.3" else "marking",
    }
    assert passes(combination(python, airflow, ray) or pytest.skip(f"python{python} is not on PATH"), tests)


def test_the_oldest_ray_heals_torch_workers_and_restores_sweeps():
    tests = {
        "cluster/test_training.py": "healed",
        "cluster/test_sweeps.py": "distributed",
        "cluster/test_lifecycle.py": "test",
        "faults/test_sweeps.py": "pbt",
        "local/test_forkserver.py": "ids_of_their_own",
        "local/test_scripts.py": "ray_train_report",
        "local/test_run_locally.py": "same_weights",
    }
    assert passes(with_ray(OLDEST_RAY), tests)
    assert passes(with_ray(OLDEST_RAY), {"nodes/test_nodes.py": "drained"})


@pytest.mark.parametrize("version", REFUSED_RAYS)
def test_an_older_ray_is_refused_before_anything_is_stored(version, tmp_path):
    with LocalRay(tmp_path / "ray", python=with_ray(version)) as ray:
        task = Training(ray, str(tmp_path / "runs"), Access(), tmp_path, entrypoint="counting:train")
        with pytest.raises(InputError, match=f"runs Ray {version}.*Upgrade the cluster"):
            task.start()

    assert task.state.attempts == []
