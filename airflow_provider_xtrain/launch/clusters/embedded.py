"""The local Ray that is used when no cluster is configured.

It must outlive the task process that wanted it, since that process defers or may be killed. So a daemon process
owns it, shares it among this machine's tasks, and ends it when it has been idle for a while.
"""

import json
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout

from ...run.journal.folder import Run
from ...run.journal.state import Attempt
from ...run.logs import ignoring
from ..jobs import Job, Jobs, UnreachableError
from .local_ray import LocalRay
from .processes import Service
from .shared import SharedCluster

log = logging.getLogger(__name__)

IDLE_SECONDS = 30.0
SILENT_SECONDS = 3600.0


class EmbeddedCluster(SharedCluster):
    is_named = False

    def __init__(self, folder: str | Path, host: str | None = None) -> None:
        self._folder = Path(folder)
        self._host = host or socket.gethostname()
        self._record = self._folder / "cluster.json"
        self._start_lock = FileLock(self._folder / "start.lock")
        """This lock is held while the cluster is started, handed to a task, or shut down."""
        self._daemon_lock = FileLock(self._folder / "daemon.lock")
        """The daemon holds this lock while it runs."""

    def connect(self) -> Jobs:
        self._check_host()
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self._start_lock:
            if self._running() is None:
                self._record.unlink(missing_ok=True)
                command = [sys.executable, "-m", __name__, str(self._folder)]
                Service(command, os.environ, self._folder / "embedded-ray.log").wait_until(self._running)
            self._record.touch()
            jobs = self._running()
        if jobs is None:
            raise UnreachableError(f"The embedded Ray ended at once. See the logs in {self._folder}.")
        return jobs

    def find(self, run: Run, attempt: Attempt) -> Job | None:
        self._check_host()
        jobs = self._running()
        return jobs.find(attempt.job_id) if jobs else None

    def serve(self) -> None:
        """The daemon's main loop."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with self._daemon_lock, LocalRay(self._folder) as ray:
            draft = self._record.with_suffix(".draft")
            draft.touch(mode=0o600)
            draft.write_text(json.dumps({"address": ray.address, "token": ray.token, "pid": os.getpid()}))
            draft.replace(self._record)
            while ray.nodes[0].process.poll() is None and not self._withdraw_if_idle(ray):
                time.sleep(2)

    def _withdraw_if_idle(self, ray: LocalRay) -> bool:
        idle_limit = IDLE_SECONDS
        try:
            if ray.jobs.any_live():
                os.utime(self._record)
        except UnreachableError as error:
            log.debug("The embedded Ray does not answer, which more likely means busy than idle: %s", error)
            idle_limit = SILENT_SECONDS
        with ignoring(Timeout), self._start_lock.acquire(timeout=0):
            if time.time() - self._record.stat().st_mtime > idle_limit:
                self._record.unlink()
                return True
        return False

    def _running(self) -> Jobs | None:
        with ignoring(FileNotFoundError):
            record = json.loads(self._record.read_text())
            try:
                with self._daemon_lock.acquire(timeout=0.2):  # not 0: another process may be testing this lock too
                    return None
            except Timeout:
                log.debug("The embedded Ray's daemon holds its lock, so it runs.")
                return Jobs(record["address"], record["token"])
        return None

    def _check_host(self) -> None:
        if self._host != socket.gethostname():
            raise UnreachableError(f"The embedded Ray runs on {self._host}, and cannot be asked from here.")


if __name__ == "__main__":
    EmbeddedCluster(sys.argv[1]).serve()
