"""The file that a running job rewrites every few seconds, to show that it is alive."""

import time

from ..journal.folder import attempt_path
from ..store import Store
from ..values import Json, encode

FRESH_FOR = 60.0


def read_heartbeat(store: Store, attempt: int) -> Json:
    """Returns the attempt's heartbeat, which is empty before the first. docs/format.md lists its keys."""
    return store.read_json(attempt_path(attempt, "heartbeat.json"))


def write_heartbeat(store: Store, attempt: int, seconds: float, log_chunks: int, **more: object) -> None:
    beat = {"time": time.time(), "seconds": round(seconds, 1), "log_chunks": log_chunks, **more}
    store.write(attempt_path(attempt, "heartbeat.json"), encode(beat))


def is_fresh(heartbeat: Json, at: float | None = None) -> bool:
    age: float = (at or time.time()) - heartbeat.get("time", 0)
    return bool(age < FRESH_FOR + heartbeat.get("every", 0))
