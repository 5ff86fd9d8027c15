"""Starting local servers, and stopping exactly the processes that we started."""

import os
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import psutil

from ...run.errors import XTrainError
from ...run.logs import ignoring

T = TypeVar("T", bound="Servers")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class Servers(ABC):
    """Servers that run inside a `with` block. If the start fails, whatever did start is stopped."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def __enter__(self: T) -> T:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Service:
    """A server process and all its descendants, with its output in a file."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self.log = log
        with log.open("ab") as output:
            # A session of its own keeps a terminal's Ctrl-C from racing our orderly stop.
            self.process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        give_up = time.monotonic() + timeout
        while not ready():
            if self.process.poll() is not None or time.monotonic() > give_up:
                tail = self.log.read_text(errors="replace")[-3000:]
                raise XTrainError(f"{self.log.stem} did not come up. The end of {self.log}:\n{tail}")
            time.sleep(0.2)

    def family(self) -> list[psutil.Process]:
        """The descendants, and those of its session whose parents have died."""
        members = []
        for process in psutil.process_iter():
            with ignoring(OSError):
                if os.getsid(process.pid) == self.process.pid:
                    members.append(process)
        for member in list(members):
            with ignoring(psutil.Error):
                members += member.children(recursive=True)
        return list(set(members))

    def stop(self, grace: float = 5) -> None:
        family = self.family()
        self.process.terminate()
        with ignoring(subprocess.TimeoutExpired):
            self.process.wait(grace)
        for process in {*family, *self.family()}:
            with ignoring(psutil.Error):
                process.kill()
        self.process.wait()
        give_up = time.monotonic() + 5
        while any(map(_is_alive, family)) and time.monotonic() < give_up:
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with ignoring(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
