"""What the controller, the launcher and the fork server tell each other."""

import json
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...run.logs import ignoring

log = logging.getLogger(__name__)

COLD_START_VARIABLE = "XTRAIN_COLD_START"
"""The variable that tells a worker why it could not be forked."""


class CannotForkError(Exception):
    """The worker must start as a new Python process. The message says why."""


class Channel:
    """JSON lines over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._lines = connection.makefile("rb")

    def send(self, value: Any) -> None:
        self.socket.sendall(json.dumps(value).encode() + b"\n")

    def receive(self) -> Any:
        """The next message. It raises `ConnectionError` once the other side is gone."""
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


class ForkedProcess:
    def __init__(
        self, channel: Channel, request: dict[str, Any], streams: list[int], timeout: float | None = None
    ) -> None:
        """Have the server fork a process with these standard streams. `timeout` limits the wait for its imports."""
        channel.socket.settimeout(timeout)
        channel.receive()  # asked only once the server is ready, so it never forks for a caller that has given up
        channel.socket.settimeout(None)
        socket.send_fds(channel.socket, [b"-"], streams)
        channel.send(request)
        answer = channel.receive()
        if "refused" in answer:
            raise CannotForkError(answer["refused"])
        self.pid = int(answer["pid"])
        self._channel = channel
        self._has_ended = False

    def wait(self) -> int:
        """Returns the exit code, or minus the signal that ended the process."""
        try:
            return int(self._channel.receive())
        except ConnectionError:
            log.debug("The monitor of process %d has died, so the process is ended.", self.pid)
            self.kill()
            return -signal.SIGKILL
        finally:
            self._has_ended = True
            self._channel.close()

    def kill(self, number: int = signal.SIGKILL) -> None:
        if not self._has_ended:
            with ignoring(ProcessLookupError):
                os.kill(self.pid, number)


@contextmanager
def socket_address(folder: str | Path) -> Iterator[str]:
    """A short path to the server's socket in this folder. A socket's path has at most 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
