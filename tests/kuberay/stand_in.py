"""What the stand-ins for KubeRay's operator and for the kubelet share."""

import threading
import time
import traceback
from contextlib import suppress

import httpx

from tests.kuberay.control_plane import RefusedError


class Controller:
    """Calls `reconcile` over and over, on a thread."""

    def __init__(self, kubernetes):
        self.kubernetes = kubernetes
        self.errors = []
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.join()
        assert not self.errors, self.errors[0]

    def event(self, kind, about, reason, message):
        name, namespace = about["metadata"]["name"], about["metadata"]["namespace"]
        body = {"metadata": {"generateName": f"{name}."}, "reason": reason, "message": message, "lastTimestamp": now()}
        body["involvedObject"] = {"kind": kind, "name": name, "namespace": namespace}
        self.kubernetes.create("events", namespace, body)

    def _run(self):
        while not self._ending.wait(0.7):
            try:
                with suppress(RefusedError, httpx.HTTPError):  # an object went meanwhile, or a test paused the server
                    self.reconcile()
            except Exception:
                self.errors.append(traceback.format_exc())


def now(offset=0):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + offset))


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)


def is_head(pod):
    return pod["metadata"]["labels"]["ray.io/node-type"] == "head"
