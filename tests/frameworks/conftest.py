"""The cluster runs in the environment that `make test-frameworks` builds."""

import os

import pytest

from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from tests.support.docs import ROOT


@pytest.fixture(scope="session")
def ray(tmp_path_factory):
    # The model was downloaded with the environment, so nothing here needs the network.
    env = os.environ | {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with LocalRay(
        tmp_path_factory.mktemp("ray"), ["--num-cpus=2"], env, str(ROOT / ".venv-frameworks/bin/python")
    ) as ray:
        yield ray
