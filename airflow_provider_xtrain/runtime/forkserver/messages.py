"""What the controller, the launcher and the fork server tell each other."""

import json
import socket
from typing import Any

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

    def ask_for_fork(self, request: dict[str, Any], streams: list[int], timeout: float | None = None) -> int:
        """Have the server fork a process with these standard streams, and return its id.

        :param timeout: How long to wait for the server's imports.
        """
        self.socket.settimeout(timeout)
        self.receive()  # asked only once the server is ready, so it never forks for a caller that has given up
        self.socket.settimeout(None)
        socket.send_fds(self.socket, [b"-"], streams)
        self.send(request)
        answer = self.receive()
        if "refused" in answer:
            raise CannotForkError(answer["refused"])
        return int(answer["pid"])

    def close(self) -> None:
        self._lines.close()
        self.socket.close()
