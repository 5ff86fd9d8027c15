"""Here, `ray` is a fake Jobs API."""

import json

import pytest

from airflow_provider_xtrain import XTrainOperator
from tests.support.fake_ray import FakeRay


@pytest.fixture
def ray(monkeypatch):
    with FakeRay("marker-secret") as ray:
        connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
        monkeypatch.setenv("AIRFLOW_CONN_XTRAIN_DEFAULT", json.dumps(connection))
        yield ray


@pytest.fixture
def operator(tmp_path):
    return lambda **given: XTrainOperator(task_id="train", entrypoint="a:b", storage=tmp_path, **given)
