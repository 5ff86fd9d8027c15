"""A Ray cluster of several nodes on this machine, whose head runs no workers."""

import json
import subprocess
import tempfile
from contextlib import suppress
from unittest import mock

import psutil

from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay

SMALL = "--object-store-memory=200000000"


# The `ray` command. The setting that keeps Ray on loopback also makes it refuse a second node, so only this command
# is shown another value.
_RAY_COMMAND = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class GrowingRay(LocalRay):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.workers = {}

    def add_node(self, *options):
        # In a folder shared with the head, a node would unpack a job's code over the copy that is running.
        own = [f"--address=127.0.0.1:{self._gcs_port}", f"--temp-dir={tempfile.mkdtemp(dir=self._temp)}"]
        return self._start_node(*own, *options, program=("-c", _RAY_COMMAND))

    def alive(self):
        return {node["node_id"] for node in self.jobs.nodes() if not node["is_head_node"]}

    def grow(self, cpus=1, gpus=0, tmpdir=None, resources=None, **variables):
        before = self.alive()
        with mock.patch.object(self, "_env", {**self._env, **variables, **({"TMPDIR": str(tmpdir)} if tmpdir else {})}):
            service = self.add_node(
                f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--resources={json.dumps(resources or {})}", SMALL
            )
        service.wait_until(lambda: bool(self.alive() - before))  # if it fails, the error has Ray's log
        (node,) = self.alive() - before
        self.workers[node] = service
        return node

    def kill(self, node):
        """Everything on it at once, with no goodbye."""
        kill_all(self.workers[node])
        self.nodes.remove(self.workers.pop(node))

    def drain(self, node, seconds):
        command = [self._python, "-m", "ray.scripts.scripts", "drain-node", f"--address=127.0.0.1:{self._gcs_port}"]
        command += [f"--node-id={node}", "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        subprocess.run([*command, f"--deadline-remaining-seconds={seconds}"], env=self.environment(), check=True)

    def restart_head(self):
        """At the same address, and empty."""
        for service in self.nodes:
            kill_all(service)
        self.stop()
        self.workers = {}
        self.start()


class Nodes(GrowingRay):
    def __init__(self, folder, python):
        super().__init__(folder, ["--num-cpus=0", SMALL], python=python)


def kill_all(service):
    for process in service.family():
        with suppress(psutil.Error):
            process.kill()
    service.process.wait()
