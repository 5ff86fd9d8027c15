"""A Ray cluster on this machine that listens on, and talks to, loopback only."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from ..jobs import Jobs, UnreachableError
from .processes import Servers, Service, free_ports

log = logging.getLogger(__name__)


def ray_is_installed() -> bool:
    try:
        return find_spec("ray") is not None
    except (ImportError, ValueError) as error:
        log.debug("Ray cannot be imported: %s", error)
        return False


class LocalRay(Servers):
    def __init__(
        self, folder: Path, options: Sequence[str] = (), env: Mapping[str, str] | None = None, python: str = ""
    ) -> None:
        self.token = secrets.token_hex(16)
        self._gcs_port, self._dashboard_port = free_ports(2)
        self.address = f"http://127.0.0.1:{self._dashboard_port}"
        self.jobs = Jobs(self.address, self.token)
        self.nodes: list[Service] = []
        """The head is the first."""
        self._folder = folder
        self._options = options
        self._python = python or sys.executable
        self._env = dict(os.environ if env is None else env)
        self._temp = ""

    def start(self) -> None:
        # Ray puts sockets in here, and their paths may not exceed 107 bytes.
        self._temp = tempfile.mkdtemp(prefix="xray", dir="/tmp")
        head = self._start_node(
            "--head",
            f"--port={self._gcs_port}",
            f"--dashboard-port={self._dashboard_port}",
            "--dashboard-host=127.0.0.1",
            f"--ray-client-server-port={free_ports(1)[0]}",
            f"--temp-dir={self._temp}",
            "--disable-usage-stats",
            *self._options,
        )
        head.wait_until(self._is_ready)

    def stop(self) -> None:
        while self.nodes:
            self.nodes.pop().stop(grace=1)
        shutil.rmtree(self._temp, ignore_errors=True)

    def _start_node(self, *options: str, program: Sequence[str] = ("-m", "ray.scripts.scripts")) -> Service:
        command = [self._python, *program, "start", "--block", "--node-ip-address=127.0.0.1"]
        # Port 0 lets the system choose: Ray's fixed defaults would clash with another Ray on this machine.
        command += [f"--dashboard-agent-listen-port={free_ports(1)[0]}", "--min-worker-port=0", "--max-worker-port=0"]
        self.nodes.append(Service([*command, *options], self.environment(), self._folder / "ray.log"))
        return self.nodes[-1]

    def environment(self) -> dict[str, str]:
        """The variables of Ray's own processes."""
        # Without this file in its HOME, Ray's dashboard asks cloud metadata addresses where it runs,
        # even with usage statistics off. Training code gets the real HOME back from XTRAIN_REAL_HOME.
        home = self._folder / "home"
        home.mkdir(parents=True, exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        inherited = {name: value for name, value in self._env.items() if not name.startswith(_NOT_INHERITED)}
        return inherited | {
            "HOME": str(home),
            "XTRAIN_REAL_HOME": str(Path.home()),
            "PATH": os.pathsep.join([str(Path(self._python).parent), self._env.get("PATH", os.defpath)]),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Else Ray Data, on a small machine, starts new processes for every epoch.
            "RAY_idle_worker_killing_time_threshold_ms": "20000",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }

    def _is_ready(self) -> bool:
        """The dashboard answers some seconds before the head has joined as a node."""
        try:
            return bool(self.jobs.nodes())
        except UnreachableError as error:
            log.debug("Ray is not up yet: %s", error)
            return False


# Airflow's variables hold its secrets, and without bytecode Ray's start can time out.
_NOT_INHERITED = ("AIRFLOW", "_AIRFLOW", "RAY_ADDRESS", "PYTHONDONTWRITEBYTECODE")
