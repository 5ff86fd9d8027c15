"""A real PostgreSQL on loopback, for Airflow's database."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from airflow_provider_xtrain.launch.clusters.processes import free_ports
from tests.support.waiting import wait_for


def find_postgres():
    """The folder of its programs: the checkout's tools, PATH, or where Debian keeps them. None if absent."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    places = [str(Path(__file__).parents[2] / ".tools/bin"), os.environ["PATH"], *debian]
    found = shutil.which("initdb", path=os.pathsep.join(places))
    return found and Path(found).resolve().parent


class Postgres:
    """`url` is for Airflow's `sql_alchemy_conn`. The server's log is in `folder`."""

    def __init__(self, folder, user="airflow", password="airflow", database="airflow"):
        self.port = free_ports(1)[0]
        self.url = f"postgresql+psycopg://{user}:{password}@127.0.0.1:{self.port}/{database}"
        self._log = Path(folder, "postgres.log")
        self._user, self._password, self._database = user, password, database
        self._programs = find_postgres()
        assert self._programs, "PostgreSQL was not found. Install Debian's or conda-forge's package `postgresql`."

    def __enter__(self):
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._output = stack.enter_context(self._log.open("ab"))
            # Not in `folder`: PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
            self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-postgres-", dir="/tmp")))
            self._identity = {}
            if os.getuid() == 0:
                nobody = pwd.getpwnam("nobody")
                self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
                os.chown(self._home, nobody.pw_uid, nobody.pw_gid)
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, stack):
        (self._home / "password").write_text(self._password)
        (self._home / "password").chmod(0o644)
        setup = ["--pgdata=data", f"--username={self._user}", "--pwfile=password", "--auth=scram-sha-256"]
        assert self._run("initdb", *setup, "--encoding=UTF8", "--locale=C", "--no-sync").wait() == 0, self._said()
        settings = ["--listen_addresses=127.0.0.1", f"--port={self.port}", "--unix_socket_directories=", "--fsync=off"]
        server = self._run("postgres", "-D", "data", *settings)
        stack.callback(server.wait)
        stack.callback(server.send_signal, signal.SIGQUIT)  # it ends its children, without waiting for clients
        where = ["--host=127.0.0.1", f"--port={self.port}", f"--username={self._user}"]
        wait_for(lambda: server.poll() is not None or self._run("pg_isready", *where, "-d", "postgres").wait() == 0)
        assert self._run("createdb", *where, self._database).wait() == 0, self._said()

    def _run(self, program, *arguments):
        return subprocess.Popen(
            [self._programs / program, *arguments],
            cwd=self._home,
            env={"PATH": os.defpath, "PGPASSWORD": self._password},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            **self._identity,
        )

    def _said(self):
        return self._log.read_text(errors="replace")[-3000:]
