"""An HTTP proxy on loopback that breaks on request. Put it before the S3 server or a Ray dashboard.

with Proxy(s3.endpoint) as proxy:  # clients use proxy.endpoint
    proxy.fail("lose_reply", times=1, method="PUT", path="/journal/")
    with proxy.outage():
        ...
"""

import http.client
import os
import socket
import struct
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_CANNED = {
    "throttle": (503, b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"),
    "conflict": (409, b"<Error><Code>ConditionalRequestConflict</Code><Message>Try again.</Message></Error>"),
    "denied": (403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"),
    "expired": (400, b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"),
    "kms": (400, b"<Error><Code>KMS.ThrottlingException</Code><Message>Rate exceeded</Message></Error>"),
    "not_found": (404, b"default backend - 404"),
}
FAULTS = ("reset", "lose_reply", "cut_reply", *_CANNED)
_PER_HOP = ("connection", "content-length", "date", "expect", "keep-alive", "server", "transfer-encoding")


class Exchange(BaseHTTPRequestHandler):
    """One request to a `LoopbackServer`, with its `body` read."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self._read_body()
        self.server.owner.requests.append((self.command, self.path))
        self.server.owner.answer(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def reply(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if len(body) < length:
                raise ConnectionError("The client died in mid-request, so nothing is passed on.")
            return body
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        while self.rfile.readline().strip():
            pass
        return body


class _Listener(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, owner):
        self.owner, self.connections = owner, set()
        super().__init__(("127.0.0.1", owner.port), Exchange)

    def get_request(self):
        connection, address = super().get_request()
        if self.owner.tls:
            connection = self.owner.tls.wrap_socket(connection, server_side=True)
        self.connections.add(connection)
        return connection, address

    def shutdown_request(self, request):
        self.connections.discard(request)
        request.close()  # with no shutdown first, which would turn a reset into a polite end

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class LoopbackServer:
    """Serves `answer(exchange)` on a port of its own, which it keeps when it goes down and comes back."""

    def __init__(self, tls=None):
        self.port, self.tls, self.requests = 0, tls, []
        self._listener = None

    @property
    def endpoint(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        self.down()

    def up(self):
        if self._listener is None:
            self._listener = _Listener(self)
            self.port = self._listener.server_address[1]
            threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def down(self):
        """Refuse new connections, and cut the open ones."""
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown()
            listener.server_close()
            for connection in list(listener.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def outage(self):
        self.down()
        try:
            yield
        finally:
            self.up()


@dataclass
class Fault:
    kind: str
    left: float
    method: str | None
    path: str
    hits: int = 0


class Proxy(LoopbackServer):
    def __init__(self, target):
        super().__init__()
        self._target = urlsplit(target)
        assert self._target.hostname == "127.0.0.1"
        self.ignores_conditions = False
        """Strip `If-None-Match`, as a store without conditional writes does."""
        self.seen = None
        """Set it to a list, to collect each request's method, path and headers."""
        self._faults, self._delays, self._lock = [], [], threading.Lock()

    def fail(self, kind, times=float("inf"), method=None, path=""):
        """Break the next `times` requests with this method and with `path` in theirs. Returns the `Fault`.

        `lose_reply` and `cut_reply` pass the request on first. The other kinds never let it arrive.
        """
        assert kind in FAULTS
        fault = Fault(kind, times, method, path)
        self._faults.append(fault)
        return fault

    def delay(self, seconds, method, path):
        """Hold each request with this method and with `path` in its own."""
        self._delays.append((seconds, method, path))

    def heal(self):
        self._faults = []

    def answer(self, exchange):
        if self.seen is not None:
            self.seen.append((exchange.command, exchange.path, exchange.headers))
        time.sleep(
            sum(delay for delay, method, path in self._delays if method == exchange.command and path in exchange.path)
        )
        kind = self._fault_for(exchange)
        if kind == "reset":
            return exchange.reset()
        if kind in _CANNED:
            return exchange.reply(*_CANNED[kind])
        try:
            response, body = self._forward(exchange)
        except (OSError, http.client.HTTPException):
            return exchange.reply(502, b"Bad Gateway")
        if kind != "lose_reply":
            headers = [(name, value) for name, value in response.getheaders() if name.lower() not in _PER_HOP]
            sent = body[: len(body) // 2] if kind == "cut_reply" else body
            exchange.reply(response.status, sent, headers, response.getheader("Content-Length", len(body)))
        return exchange.reset() if kind else None

    def _fault_for(self, exchange):
        with self._lock:
            for fault in self._faults:
                if fault.left and fault.method in (None, exchange.command) and fault.path in exchange.path:
                    fault.left, fault.hits = fault.left - 1, fault.hits + 1
                    return fault.kind
        return None

    def _forward(self, exchange):
        headers = {name: value for name, value in exchange.headers.items() if name.lower() not in _PER_HOP}
        token = headers.pop("X-Amz-Security-Token", None)  # the S3 server knows no temporary keys
        if (self.ignores_conditions and headers.pop("If-None-Match", None)) or token:
            headers = _signed_again(exchange, headers)
        with closing(http.client.HTTPConnection(self._target.hostname, self._target.port, timeout=300)) as upstream:
            upstream.request(exchange.command, exchange.path, exchange.body or None, headers)
            response = upstream.getresponse()
            return response, response.read()


def _signed_again(exchange, headers):
    """The client's signature covered the header that was stripped. The keys are the tests' own."""
    request = AWSRequest(exchange.command, f"http://{headers['Host']}{exchange.path}", headers, exchange.body)
    keys = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    S3SigV4Auth(keys, "s3", os.environ["AWS_DEFAULT_REGION"]).add_auth(request)
    return dict(request.headers)
