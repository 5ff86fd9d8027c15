"""What Compose makes of the files in docker/. It needs no Docker engine."""

import json

import pytest

from tests.deploy.environments import ROOT
from tests.deploy.stack import compose_config

SECRETS = (
    "AIRFLOW_ADMIN_PASSWORD",
    "AIRFLOW_API_SECRET",
    "AIRFLOW_JWT_SECRET",
    "POSTGRES_PASSWORD",
    "RAY_AUTH_TOKEN",
    "S3_AIRFLOW_SECRET",
    "S3_CLUSTER_SECRET",
)


@pytest.fixture(scope="module", params=[(), ("compose.gpu.yaml",)], ids=["cpu", "gpu"])
def services(request):
    return compose_config(*request.param)["services"]


def test_ports_are_open_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_every_server_has_a_health_check(services):
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"airflow-prepare", "xtrain"}


def test_every_ray_node_asks_for_the_token(services):
    assert {services[name]["environment"]["RAY_AUTH_MODE"] for name in ("ray-head", "ray-worker")} == {"token"}


def test_the_dockerfiles_copy_files_that_exist(services):
    dockerfiles = {service["build"]["dockerfile"] for service in services.values() if "build" in service}
    lines = [line.split() for name in dockerfiles for line in (ROOT / name).read_text().splitlines()]
    sources = [source for words in lines if words[:1] == ["COPY"] for source in words[1:-1]]
    assert sources
    assert [source for source in sources if not (ROOT / source).exists()] == []


def test_own_secrets_replace_every_default():
    config = compose_config(**{name: f"own-{name}" for name in SECRETS})
    resolved = json.dumps([config["services"], config["configs"]])
    assert "change-me" not in resolved
    assert [name for name in SECRETS if f"own-{name}" not in resolved] == []


def test_the_gpu_override_gives_one_node_every_gpu_and_a_cuda_torch():
    services = compose_config("compose.gpu.yaml")["services"]
    deploy = services["ray-worker"]["deploy"]
    assert deploy["replicas"] == 1
    assert deploy["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert services["ray-worker"]["build"]["args"] == services["ray-head"]["build"]["args"] == {"TORCH_INDEX": ""}
