"""Has the node's fork server run a Ray worker, and stands in for that worker. If it cannot, it becomes the worker.

Usage: launcher SERVER_NAME HOST PORT MODULES SCRIPT [ARGUMENT ...]
"""

import fcntl
import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ...run.logs import ignoring
from ..common.scratch import Scratch
from .messages import COLD_START_VARIABLE, CannotForkError, Channel, ForkedProcess, socket_address

IMPORT_WAIT = 40.0
"""Ray gives up on a worker that has not registered within 60 s."""
_ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main(name: str, host: str, port: str, modules: str, *command: str) -> NoReturn:
    python = _rays_python()
    if python and os.path.dirname(python) != os.path.dirname(sys.executable):
        os.execv(python, [python, *sys.orig_argv[1:]])
    try:
        if Path(command[0]).name != "default_worker.py":
            raise CannotForkError("Ray starts its workers with an unknown script")
        node = _option(command, "--node-id") or socket.gethostname()
        folder = Scratch(f"{name}-{node[:16]}").path
        channel = _connect(folder, (host, int(port)), [modules, command[0]])
        request = {"python": sys.executable, "command": command, "cwd": os.getcwd(), "variables": dict(os.environ)}
        worker = ForkedProcess(channel, request, [0, 1, 2], IMPORT_WAIT)
    except TimeoutError:
        _start_cold(command, f"the fork server's imports take more than {IMPORT_WAIT:g} s")
    except ConnectionError:
        _start_cold(command, "the fork server has ended")
    except (CannotForkError, OSError) as error:
        _start_cold(command, str(error))
    _stand_in_for(worker)


def _rays_python() -> str | None:
    """The Python that Ray would have run, which need not be on PATH. None if a `runtime_env` has activated another."""
    with ignoring(KeyError, OSError):
        raylet = Path("/proc", os.environ["RAY_RAYLET_PID"])
        arguments = os.fsdecode((raylet / "cmdline").read_bytes()).split("\0")
        variables = os.fsdecode((raylet / "environ").read_bytes()).split("\0")
        environments = [f"{name}={os.environ[name]}" for name in _ENVIRONMENT_VARIABLES if name in os.environ]
        command = _option(arguments, "--python_worker_command")
        if command and all(environment in variables for environment in environments):
            return shlex.split(command)[0]
    return None


def _option(arguments: Sequence[str], name: str) -> str | None:
    """The value of an argument of the form NAME=VALUE."""
    for argument in arguments:
        if argument.startswith(f"{name}="):
            return argument.partition("=")[2]
    return None


def _start_cold(command: tuple[str, ...], reason: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and `exec` would pass that on
        signal.signal(number, signal.SIG_DFL)
    os.execve(sys.executable, [sys.executable, *command], {**os.environ, COLD_START_VARIABLE: reason})


def _connect(folder: Path, controller: tuple[str, int], server_arguments: list[str]) -> Channel:
    """Connect to the node's server. The first launcher starts it, and so does the next one if it has died."""
    connection = socket.socket(socket.AF_UNIX)
    with socket_address(folder) as address:
        if connection.connect_ex(address):
            with _connect_to_job(controller) as job, (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if connection.connect_ex(address):
                    _start_server(address, job, [str(folder), *server_arguments])
                    connection.connect(address)
    return Channel(connection)


def _connect_to_job(controller: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_connection(controller, timeout=2)
    except OSError as error:
        raise CannotForkError(f"the node cannot reach the job at {controller[0]}:{controller[1]} ({error})") from None


def _start_server(address: str, job: socket.socket, arguments: list[str]) -> None:
    Path(address).unlink(missing_ok=True)
    with socket.create_server(address, family=socket.AF_UNIX, backlog=1024) as listener:
        shared = listener.fileno(), job.fileno()
        command = [sys.executable, "-m", f"{__package__}.server", *map(str, shared), *arguments]
        subprocess.Popen(command, pass_fds=shared, start_new_session=True)


def _stand_in_for(worker: ForkedProcess) -> NoReturn:
    """Pass signals on to the worker, and end as it does."""
    for number in _FORWARDED:
        signal.signal(number, lambda received, _: worker.kill(received))
    code = worker.wait()
    if code < 0:
        with ignoring(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
