"""A client for Ray's Jobs API."""

import logging
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlsplit

import httpx

from ..run.errors import InputError, XTrainError
from ..run.failures.outcome import Outcome
from ..run.retry import retry
from ..run.values import Json
from .bundle import Package

log = logging.getLogger(__name__)

T = TypeVar("T")

_STATUSES = ("PENDING", "RUNNING", "STOPPED", "SUCCEEDED", "FAILED")


class UnreachableError(XTrainError):
    """The cluster gave no usable answer, which does not mean that its jobs are dead."""


class RefusedError(InputError):
    """The cluster answered, and does not accept the token or the lack of one."""


@dataclass(frozen=True)
class Job:
    status: str
    message: str = ""
    exit_code: int | None = None
    outcome: Outcome | None = None
    """Why it is over, if Kubernetes knows that better than Ray."""

    waiting_for: str = ""
    """Why its cluster, or a pod that the cluster needs, has not started."""

    lost_pods: Mapping[str, Outcome] = field(default_factory=dict)
    """Why each of its lost pods ended, by the pod's name."""

    @property
    def live(self) -> bool:
        return self.status in ("PENDING", "RUNNING")


class Jobs:
    """Each method sends its request once. Wrap it in `retry_while_unreachable` to wait out an outage."""

    advice: ClassVar[Json] = {
        "no token": "Put the cluster's token (RAY_AUTH_TOKEN) in the connection's Token field.",
        "wrong token": "The connection's token is wrong: use the cluster's RAY_AUTH_TOKEN.",
        "needless token": "If the cluster runs without token auth, empty the connection's Token field.",
        "certificate": "Set the connection's CA bundle.",
    }

    def __init__(
        self,
        address: str,
        token: str | None = None,
        verify: bool | str = True,
        page: str = "",
        *,
        proxy_authorization: str | None = None,
        use_ray_auth_header: bool = False,
        client_cert: str | None = None,
        client_key: str | None = None,
    ) -> None:
        """If a proxy wants its own `Authorization` header, Ray's token goes in `X-Ray-Authorization`."""
        self.address = address
        self._page = (page or address).rstrip("/")
        token = (token or "").strip()
        authorization = (proxy_authorization or "").strip()
        if not re.fullmatch(r"[ -~]*", token + authorization):  # httpx's own error would quote the token
            raise InputError("The connection's token holds a line break or a non-ASCII character. Enter it again.")
        header = "X-Ray-Authorization" if authorization or use_ray_auth_header else "Authorization"
        self._has_token = bool(token)
        self._headers = {}
        if token:
            self._headers[header] = f"Bearer {token}"
        if authorization:
            self._headers["Authorization"] = authorization
        is_local = urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")
        self._http = _client(verify, client_cert, client_key, is_local)

    def page(self, job_id: str) -> str:
        return f"{self._page}/#/jobs/{job_id}"

    def version(self) -> Json:
        reply = self._ask("GET", "/api/version", also=(404,))
        about = _json(reply)
        if "ray_version" not in about:
            raise UnreachableError(
                f"{self.address} answers, but not as a Ray dashboard (HTTP {reply.status_code}). "
                "Check the port and any path prefix."
            )
        return about

    def find(self, job_id: str) -> Job | None:
        """The job, or None if Ray itself says that it has no such job. A proxy's 404 is an outage."""
        reply = self._ask("GET", f"/api/jobs/{job_id}", also=(404,))
        if reply.status_code == 404 and f"Job {job_id} does not exist" in reply.text:
            return None
        job = _json(reply)
        if job.get("status") not in _STATUSES:  # proxies' errors have a "status" too
            raise UnreachableError(f"{self.address} answered {reply.status_code}, and the answer is not Ray's.")
        return Job(job["status"], job.get("message") or "", job.get("driver_exit_code"))

    def any_live(self) -> bool:
        return any(Job(job["status"]).live for job in self._ask("GET", "/api/jobs/").json())

    def submit(self, request: Json) -> None:
        """Submit a job. This is safe to repeat: Ray refuses an id that it has, and then the job is ours."""
        try:
            self._ask("POST", "/api/jobs/", json=request)
        except UnreachableError as error:
            if self.find(request["submission_id"]) is None:
                raise
            log.debug("Ray has the job, though its submission failed: %s", error)

    def stop(self, job_id: str) -> None:
        self._ask("POST", f"/api/jobs/{job_id}/stop", also=(404,))

    def upload(self, package: Package) -> None:
        path = f"/api/packages/gcs/{package.name}"
        if self._ask("GET", path, also=(404,)).status_code == 404:
            self._ask("PUT", path, content=package.data, timeout=300)
            self._ask("GET", path)  # only a GET keeps Ray from collecting it before the job starts

    def logs(self, job_id: str) -> str:
        """The whole log in one request, so use it only for a job that prints little."""
        reply = self._ask("GET", f"/api/jobs/{job_id}/logs")
        return str(_json(reply).get("logs", ""))

    def nodes(self) -> list[Json]:
        """The nodes that are alive."""
        reply = self._ask("GET", "/api/v0/nodes?limit=10000")
        nodes = _json(reply).get("data", {}).get("result", {}).get("result", [])
        return [node for node in nodes if node["state"] == "ALIVE"]

    def resources(self) -> dict[str, float]:
        """The total resources of the nodes that are alive."""
        total: dict[str, float] = {}
        for node in self.nodes():
            for name, amount in node["resources_total"].items():
                total[name] = total.get(name, 0) + amount
        return total

    def _ask(self, method: str, path: str, also: tuple[int, ...] = (), **options: Any) -> httpx.Response:
        try:
            reply = self._http.request(method, self.address + path, headers=self._headers, **options)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = self.advice["certificate"]
                raise InputError(f"The certificate of {self.address} is not trusted: {error}. {advice}") from None
            raise UnreachableError(f"No answer from {self.address}: {type(error).__name__}: {error}") from None
        status = reply.status_code
        if reply.is_success or status in also:
            return reply
        if status in (401, 403):
            if not self._has_token:
                problem = "no token"
            elif status == 403:
                problem = "wrong token"
            else:
                problem = "needless token"
            raise RefusedError(f"{self.address} refused access (HTTP {status}). {self.advice[problem]}")
        said = reply.text.strip()[-500:]
        if method == "POST" and "env_vars" in reply.text:
            said = ""  # Ray's answer to a bad submission quotes the request, with any secret in its environment
        if status >= 500 or status in (404, 408, 429):
            raise UnreachableError(f"{self.address} answered {status} to {method} {path}: {said}")
        if reply.has_redirect_location:
            raise InputError(f"{self.address} redirects to {reply.headers['location']}. Give the final address.")
        raise InputError(f"{self.address} refused {method} {path} (HTTP {status}): {said}")


def retry_while_unreachable(call: Callable[[], T], timeout: float) -> T:
    try:
        return retry(call, UnreachableError, timeout)
    except UnreachableError as error:
        raise UnreachableError(f"{error} Gave up after {timeout:g} s. Check the cluster's address.") from None


def _json(reply: httpx.Response) -> Json:
    try:
        return dict(reply.json())
    except (ValueError, TypeError) as error:
        log.debug("The dashboard's answer is not a JSON object: %s", error)
        return {}


@cache
def _client(verify: bool | str, cert: str | None, key: str | None, is_local: bool) -> httpx.Client:
    """A shared client, as a TLS context costs about a megabyte and a triggerer may watch hundreds of jobs."""
    try:
        if isinstance(verify, str):
            context = ssl.create_default_context(cafile=verify)
        else:
            context = httpx.create_ssl_context(verify=verify)
    except OSError as error:
        raise InputError(f"Cannot read the CA bundle {verify}: {error}. It must exist on every Airflow host.") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")  # without a password, OpenSSL would prompt for one
    except OSError as error:
        raise InputError(f"Cannot use the client certificate {cert} with its unencrypted key: {error}") from None
    return httpx.Client(verify=context, trust_env=not is_local, timeout=httpx.Timeout(30, connect=5))
