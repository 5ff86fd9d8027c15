"""Real Kubernetes servers, Ray and S3, with stand-ins for KubeRay's operator and the kubelet."""

import os
import uuid
from pathlib import Path

import pytest

from airflow_provider_xtrain.cli import clusters
from tests.kuberay.control_plane import ControlPlane
from tests.kuberay.kubelet import IMAGE, Kubelet
from tests.kuberay.ray_operator import Operator
from tests.support.trainings import NO_TORCH, Training
from tests.support.waiting import wait_for

KINDS = ("rayjobs", "rayclusters", "pods", "secrets")


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    crds = os.environ.get("XTRAIN_KUBERAY_CRDS")
    assert crds, "Set XTRAIN_KUBERAY_CRDS: see docs/contributing.md"
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        control_plane.install_kuberay(Path(crds))
        yield control_plane


@pytest.fixture(scope="session")
def kubelet(kubernetes, tmp_path_factory, cluster_python):
    with Kubelet(kubernetes, tmp_path_factory.mktemp("pods"), cluster_python) as kubelet, Operator(kubernetes, kubelet):
        yield kubelet


@pytest.fixture
def namespace(kubernetes, kubelet, monkeypatch):
    """A new one, which the kubeconfig names. Each test ends by showing that nothing is left in it, and no Ray runs."""
    name = kubernetes.add_namespace(f"ml-{uuid.uuid4().hex[:6]}")
    monkeypatch.setenv("KUBECONFIG", kubernetes.kubeconfig(namespace=name))
    yield name
    try:
        wait_for(lambda: not any(kubernetes.list(kind, name) for kind in KINDS) and not kubelet.rays, 45, every=0.5)
    finally:
        for left in kubernetes.list("rayjobs", name):  # so that a failed test does not starve the next
            kubernetes.delete("rayjobs", left)


class KubeRayTraining(Training):
    def cluster(self):
        return clusters.kuberay()


@pytest.fixture
def training(namespace, s3, s3_uri, tmp_path):
    """The pods have no keys for S3 but those that are forwarded."""
    keys = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION")}

    def make(uri=None, **arguments):
        name, variables = uuid.uuid4().hex[:6], {"AWS_ENDPOINT_URL_S3": s3.endpoint, **keys}
        defaults = {"entrypoint": "counting:train", "trainer": NO_TORCH, "kuberay": {"image": IMAGE}}
        return KubeRayTraining(
            None, uri or f"{s3_uri}/{name}", s3.access(), tmp_path, variables, **defaults | arguments
        )

    return make
