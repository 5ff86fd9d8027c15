"""A real Kubernetes control plane on loopback, with KubeRay's CRDs and nodes that have no kubelet."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import yaml

from airflow_provider_xtrain.launch.clusters.processes import Servers, Service, free_ports
from tests.support.docs import ROOT
from tests.support.s3 import find_tool
from tests.support.waiting import wait_for

_GROUPS = {
    **dict.fromkeys(("rayjobs", "rayclusters"), "/apis/ray.io/v1"),
    **dict.fromkeys(("roles", "rolebindings"), "/apis/rbac.authorization.k8s.io/v1"),
    "customresourcedefinitions": "/apis/apiextensions.k8s.io/v1",
}


class RefusedError(Exception):
    """Its argument is the message of Kubernetes."""


class ControlPlane(Servers):
    """Its methods act as the administrator. The user `airflow` has only what `add_namespace` grants."""

    def __init__(self, folder):
        self.folder = folder
        self.port, self._etcd, self._peer = free_ports(3)
        self.address = f"https://127.0.0.1:{self.port}"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", "airflow")}
        self._services = {}

    def start(self):
        folder, etcd = self.folder, f"http://127.0.0.1:{self._etcd}"
        certificate = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout", "key", "-out", "cert"]
        subprocess.run(
            ["openssl", "req", *certificate, "-addext", "subjectAltName=IP:127.0.0.1"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        users = [f"{self.tokens['admin']},admin,1,system:masters", f"{self.tokens['airflow']},airflow,2"]
        (folder / "tokens").write_text("\n".join(users))
        self._http = httpx.Client(
            base_url=self.address,
            verify=ssl.create_default_context(cafile=folder / "cert"),
            headers={"Authorization": f"Bearer {self.tokens['admin']}"},
            timeout=60,
            trust_env=False,
        )
        peer = f"http://127.0.0.1:{self._peer}"
        self._run(
            "etcd",
            f"--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --unsafe-no-fsync",
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={self.port}",
            f"--tls-cert-file={folder}/cert --tls-private-key-file={folder}/key --token-auth-file={folder}/tokens",
            f"--service-account-key-file={folder}/key --service-account-signing-key-file={folder}/key",
            f"--service-account-issuer={self.address} --service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC --endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
        ).wait_until(self._is_ready)

    def stop(self):
        for service in reversed(self._services.values()):
            service.stop(grace=0)

    def install_kuberay(self, crds):
        """The controllers start after the CRDs, so that the garbage collector knows them at once."""
        for name in ("rayclusters", "rayjobs"):
            crd = yaml.load((crds / f"ray.io_{name}.yaml").read_text(), yaml.CSafeLoader)
            self.create("customresourcedefinitions", None, crd)
            wait_for(lambda: self._http.get(f"/apis/ray.io/v1/{name}").is_success)  # noqa: B023
        common = f"--kubeconfig={self.kubeconfig('admin')} --secure-port=0 --leader-elect=false"
        self._run("kube-controller-manager", common, "--controllers=garbagecollector,resourcequota,serviceaccount")
        self._run("kube-scheduler", common)
        room = {"cpu": "64", "memory": "512Gi", "pods": "100", "nvidia.com/gpu": "2"}
        self.create("nodes", None, {"metadata": {"name": "node"}, "status": {"capacity": room, "allocatable": room}})

    def add_namespace(self, name):
        """With the shipped Role, bound to `airflow`."""
        self.create("namespaces", None, {"metadata": {"name": name}})
        role, binding = yaml.safe_load_all((ROOT / "docs/kuberay-role.yaml").read_text())
        self.create("roles", name, role)
        self.create("rolebindings", name, binding | {"subjects": [{"kind": "User", "name": "airflow"}]})
        wait_for(lambda: self.list("serviceaccounts", name))
        return name

    def kubeconfig(self, user="airflow", namespace="default", token=None):
        cluster = {"server": self.address, "certificate-authority": str(self.folder / "cert")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self.tokens[user]}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": namespace}}],
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(json.dumps(config))
        return str(path)

    def pause(self):
        """The API server accepts connections, and answers none."""
        self._services["kube-apiserver"].family()[0].suspend()

    def resume(self):
        self._services["kube-apiserver"].family()[0].resume()

    def list(self, kind, namespace=None):
        return self._ask("GET", kind, namespace)["items"]

    def create(self, kind, namespace, body, path=""):
        return self._ask("POST", kind, namespace, path, json=body)

    def patch(self, kind, resource, changes, part=""):
        name, namespace = resource["metadata"]["name"], resource["metadata"].get("namespace")
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._ask("PATCH", kind, namespace, f"/{name}{part}", content=json.dumps(changes), headers=headers)

    def set_status(self, kind, resource, **status):
        return self.patch(kind, resource, {"status": status}, "/status")

    def delete(self, kind, resource, **options):
        return self._ask(
            "DELETE", kind, resource["metadata"].get("namespace"), f"/{resource['metadata']['name']}", params=options
        )

    def _ask(self, method, kind, namespace, path="", **options):
        scope = f"/namespaces/{namespace}" if namespace else ""
        reply = self._http.request(method, f"{_GROUPS.get(kind, '/api/v1')}{scope}/{kind}{path}", **options)
        if not reply.is_success:
            raise RefusedError(reply.json()["message"])
        return reply.json()

    def _run(self, program, *options):
        path = find_tool(program)
        assert path, f"{program} is needed: see docs/contributing.md"
        command = [path, *" ".join(options).split()]
        self._services[program] = Service(command, {"PATH": os.defpath}, Path(self.folder, f"{program}.log"))
        return self._services[program]

    def _is_ready(self):
        with suppress(httpx.HTTPError):
            return self._http.get("/readyz").is_success
        return False
