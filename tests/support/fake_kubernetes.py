"""The part of Kubernetes' API that a task uses, on loopback. Nothing runs: a test sets statuses and pods."""

import json
import uuid
from urllib.parse import urlsplit

from tests.support.proxy import LoopbackServer


class FakeKubernetes(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.ray_jobs, self.secrets, self.pods = {}, {}, []
        self.admit = lambda ray_job: None
        """An admission webhook. It may change a new RayJob, or return the message with which it is refused."""

    def connection(self):
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.endpoint}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        return json.dumps({"conn_type": "kubernetes", "extra": {"kube_config": json.dumps(config)}})

    def set_status(self, stage, **status):
        (ray_job,) = self.ray_jobs.values()
        ray_job["status"] = {"jobDeploymentStatus": stage, **status}
        ray_job["metadata"]["resourceVersion"] = uuid.uuid4().hex

    def answer(self, exchange):
        status, body = self._route(exchange.command, urlsplit(exchange.path), json.loads(exchange.body or "{}"))
        exchange.reply(status, json.dumps(body).encode())

    def _route(self, method, url, body):
        name = url.path.rstrip("/").rpartition("/")[2]
        if name == "v1":
            return 200, {"resources": [{"name": "rayjobs"}]}
        if name == "selfsubjectaccessreviews":
            return 201, {"status": {"allowed": True}}
        if (method, name) == ("POST", "rayjobs"):
            return self._create_ray_job(body, is_dry_run="dryRun" in url.query)
        if (method, name) == ("POST", "secrets"):
            self.secrets[body["metadata"]["ownerReferences"][0]["name"]] = body
            return 201, body
        if name == "pods":
            return 200, {"items": self.pods}
        if name in ("rayjobs", "events", "resourcequotas"):
            return 200, {"items": []}
        if name not in self.ray_jobs:
            return 404, {"kind": "Status", "message": "not found"}
        if method == "DELETE":
            self.secrets.pop(name, None)
            return 200, self.ray_jobs.pop(name)
        return 200, self.ray_jobs[name]

    def _create_ray_job(self, ray_job, is_dry_run):
        refusal = self.admit(ray_job)
        if refusal:
            return 403, {"kind": "Status", "message": refusal}
        ray_job["metadata"] |= {"uid": "1", "resourceVersion": "1", "namespace": "default"}
        if not is_dry_run:
            self.ray_jobs[ray_job["metadata"]["name"]] = ray_job
        return 201, ray_job
