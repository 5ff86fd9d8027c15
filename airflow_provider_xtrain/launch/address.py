"""The address of a cluster's dashboard, which serves the Jobs API."""

import logging
from typing import Any
from urllib.parse import urlsplit

from ..run.errors import InputError

log = logging.getLogger(__name__)

DASHBOARD_PORT = 8265
_SCHEME_PORTS = {"http": 80, "https": 443}
_OTHER_PORTS = {6379: "Ray's GCS", 10001: "Ray Client"}


def clean_address(given: Any, name: str = "ray_address", port: int | None = None) -> str:
    """The address as `http(s)://host[:port][/prefix]`. A bare host means plain HTTP on the dashboard's usual port."""
    text = given.strip() if isinstance(given, str) else ""
    if "@" in text:
        raise InputError(f"{name} holds credentials, which would end up in logs. Put the token in the connection.")
    if text in ("auto", "local"):
        raise InputError(f"{name} {text!r} is for ray.init(). Give the dashboard address, such as 'http://head:8265'.")
    has_scheme = "://" in text
    try:
        url = urlsplit(text if has_scheme else f"http://{text}")
        port = url.port or port
    except ValueError as error:
        log.debug("%s is not a URL: %s", name, error)
        url = urlsplit("")
    if not port and not has_scheme:
        port = DASHBOARD_PORT
    if not url.hostname or " " in url.netloc:
        raise InputError(f"{name} must be the Ray dashboard's address, such as 'http://head:8265', not {given!r}.")
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    if url.scheme not in ("http", "https") or port in _OTHER_PORTS:
        other = _OTHER_PORTS.get(port or 0, "another protocol")
        raise InputError(
            f"{name} {text!r} is an address for {other}. Give the dashboard address: 'http://{host}:{DASHBOARD_PORT}'."
        )
    if port:
        host = f"{host}:{port}"
    return f"{url.scheme}://{host}{url.path.rstrip('/')}"


def has_origin_of(given: str, address: str, port: int | None = None) -> bool:
    """Whether `given` and `port`, as a user typed them, name the scheme, host and port of the clean `address`."""
    try:
        return _origin(clean_address(given, port=port)) == _origin(address)
    except InputError as error:
        log.debug("An address that is no dashboard's matches no other: %s", error)
        return False


def _origin(address: str) -> tuple[str, str | None, int]:
    url = urlsplit(address)
    return url.scheme, url.hostname, url.port or _SCHEME_PORTS[url.scheme]
