"""A node's fork server for one job. It imports the libraries once, and forks a monitor and a worker for each launcher.

Usage: server LISTENER_FD JOB_FD FOLDER MODULES SCRIPT
"""

import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from ...run.logs import ignoring
from ..common.scratch import HeldFolder
from ..common.thread_count import use_rays_thread_count
from .messages import Channel
from .preload import Preloaded
from .scripts import remember_server


def main(listener_fd: str, job_fd: str, folder: str, modules: str, script: str) -> None:
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as in `python SCRIPT`
    held = HeldFolder(Path(folder))
    preloaded = Preloaded(modules.split(","))
    with socket.socket(fileno=int(listener_fd)) as listener, socket.socket(fileno=int(job_fd)) as job:
        channel = _serve(listener, job)
    if channel is None:
        held.remove()
        os._exit(0)
    held.release_in_child()
    request = _fork_worker(channel, preloaded)
    os.chdir(request["cwd"])
    preloaded.adopt(request["variables"])
    if "module" in request:
        _run_module(request["module"])
    else:
        remember_server(folder)
        sys.argv = request["command"]
        runpy.run_path(sys.argv[0], run_name="__main__")


def _run_module(module: str) -> None:
    """Run a script's process as `python -u -m MODULE` would. The working folder takes the place of the job's code."""
    code_dir = os.environ.get("XTRAIN_CODE_DIR")
    sys.path[:] = [os.getcwd(), *(path for path in sys.path[1:] if path != code_dir)]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    use_rays_thread_count()
    runpy.run_module(module, run_name="__main__")


def _serve(listener: socket.socket, job: socket.socket) -> Channel | None:
    """Returns in a new process for each launcher. In the server it returns None, once the job has ended."""
    job.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # in case the job's node is lost
    job.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    job.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the monitors
    while True:
        readable, _, _ = select.select([listener, job], [], [])
        if job in readable:
            return None
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return Channel(connection)
        connection.close()


def _fork_worker(channel: Channel, preloaded: Preloaded) -> Any:
    """Returns the launcher's request, in the worker. This process stays as its monitor."""
    with ignoring(OSError):
        channel.send("ready")
        _, streams, _, _ = socket.recv_fds(channel.socket, 1, 3)
        request = channel.receive()
        problem = preloaded.problem
        if "module" not in request:  # a script's worker was itself forked here, so its variables have passed
            problem = problem or preloaded.mismatch(request["python"], request["variables"])
        if problem:
            channel.send({"refused": problem})
            os._exit(0)
        pid = os.fork()
        if pid == 0:
            channel.close()
            os.setpgid(0, 0)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return request
        _monitor(pid, channel)
    os._exit(0)


def _monitor(pid: int, channel: Channel) -> None:
    def kill_when_the_launcher_ends() -> None:
        with ignoring(OSError):
            channel.send({"pid": pid})
            announced.set()
            channel.receive()
        with ignoring(ProcessLookupError):  # it has just ended by itself
            os.kill(pid, signal.SIGKILL)
        announced.set()

    announced = threading.Event()
    threading.Thread(target=kill_when_the_launcher_ends, daemon=True).start()
    announced.wait()
    _, status = os.waitpid(pid, 0)
    channel.send(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main(*sys.argv[1:])
