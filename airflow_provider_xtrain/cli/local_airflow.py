"""Airflow's real components on this machine, on loopback only, with a client for their REST API."""

import os
import secrets
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from ..launch.clusters.processes import Servers, Service, free_ports
from ..run.errors import XTrainError
from ..run.logs import ignoring
from ..run.values import Json

COMPONENTS = {
    "api-server": ["--host", "127.0.0.1", "--workers", "1"],
    "dag-processor": [],
    # Their log servers would listen on every interface.
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}


class LocalAirflow(Servers):
    def __init__(self, home: Path, dags: Path, env: Mapping[str, str] | None = None, python: str = "") -> None:
        self.home = home
        self.services: dict[str, Service] = {}
        self._python = python or sys.executable
        port = free_ports(1)[0]
        self.url = f"http://127.0.0.1:{port}"
        settings = {
            "API__PORT": str(port),
            "API__BASE_URL": self.url,
            "API__SECRET_KEY": secrets.token_hex(16),
            "API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "CORE__DAGS_FOLDER": str(dags),
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__LOAD_EXAMPLES": "False",
            "CORE__PARALLELISM": "4",
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
            "CORE__TEST_CONNECTION": "Enabled",
            "DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "120",
        }
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
            **{f"AIRFLOW__{name}": value for name, value in settings.items()},
            "AIRFLOW_HOME": str(home),
            "PATH": os.pathsep.join([str(Path(self._python).parent), os.environ.get("PATH", os.defpath)]),
            "NO_PROXY": ",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY")])),
            **(env or {}),
        }
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def start(self) -> None:
        migration = self._spawn("migration", "db", "migrate")
        migration.wait_until(lambda: migration.process.poll() == 0)
        del self.services["migration"]
        for name in COMPONENTS:
            self.start_component(name)
        self.services["api-server"].wait_until(self._log_in)

    def start_component(self, name: str, label: str = "") -> Service:
        return self._spawn(label or name, name, *COMPONENTS[name])

    def stop(self) -> None:
        while self.services:
            _, service = self.services.popitem()
            service.stop(grace=0.5)
        self.http.close()

    def api(self, method: str, path: str, **options: Any) -> Any:
        reply = self.http.request(method, f"/api/v2/{path}", **options)
        if not reply.is_success:
            raise XTrainError(f"Airflow answered {reply.status_code} to {method} {path}: {reply.text[:500]}")
        return reply.json() if reply.content else None

    def trigger(self, dag_id: str, conf: Json | None = None) -> str:
        """Start a run once the DAG has been parsed, and return its id."""

        def is_parsed() -> bool:
            errors = self.api("GET", "importErrors")["import_errors"]
            if errors:
                raise XTrainError(f"{errors[0]['filename']} does not import:\n{errors[0]['stack_trace']}")
            return self.http.get(f"/api/v2/dags/{dag_id}").is_success

        self.services["dag-processor"].wait_until(is_parsed)
        run_id = f"manual_{time.strftime('%Y%m%dT%H%M%S')}_{uuid.uuid4().hex[:4]}"
        self.api(
            "POST", f"dags/{dag_id}/dagRuns", json={"dag_run_id": run_id, "logical_date": None, "conf": conf or {}}
        )
        return run_id

    def _spawn(self, label: str, *arguments: str) -> Service:
        command = [self._python, "-m", "airflow", *arguments]
        self.services[label] = Service(command, self.env, self.home / "logs" / f"{label}.log")
        return self.services[label]

    def _log_in(self) -> bool:
        with ignoring(httpx.HTTPError):
            reply = self.http.get("/auth/token")  # gives a token only where no login is required
            if reply.is_success:
                self.http.headers["Authorization"] = f"Bearer {reply.json()['access_token']}"
            return True
        return False
