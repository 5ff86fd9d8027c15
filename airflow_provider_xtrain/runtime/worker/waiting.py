"""Tells what a rank's training thread is waiting for."""

import json
import sys
import traceback
from contextlib import suppress
from typing import Literal

WaitingFor = Literal["other ranks", "Ray", None]

_OURS = __name__.partition(".")[0]
_CALLS_TO_OTHER_RANKS = (
    "torch.distributed.distributed_c10d",
    "ray.train.collective",
    f"{_OURS}.runtime.coordinator.client",
    f"{_OURS}.runtime.script.pipe",
)
_CALLS_TO_RAY = ("ray.data", "ray._private.client_mode_hook")
"""The second wraps `ray.get` and `ray.wait`."""

_FLIGHT_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def waiting_for(thread_id: int | None) -> WaitingFor:
    frame = sys._current_frames().get(thread_id or 0)  # noqa: SLF001
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(frame)] if frame else []
    if _is_in_a_collective() or any(module.startswith(_CALLS_TO_OTHER_RANKS) for module in modules):
        return "other ranks"
    # Ray's own frames, below our function, are at the bottom of every worker's stack.
    inner = modules[: next((place for place, module in enumerate(modules) if module.startswith(_OURS)), 0)]
    if any(module.startswith(_CALLS_TO_RAY) for module in inner):
        return "Ray"
    return None


def _is_in_a_collective() -> bool:
    """torch's flight recorder also knows the collectives that native code starts, as in a backward pass."""
    library = sys.modules.get("torch._C._distributed_c10d")
    for name in _FLIGHT_RECORDERS:
        with suppress(AttributeError, TypeError, KeyError, RuntimeError):  # the functions are private, and may change
            groups = json.loads(getattr(library, name)(False, False)).get("pg_status", {})
            if any(map(_has_open_collective, groups.values())):
                return True
    return False


def _has_open_collective(status: dict[str, str]) -> bool:
    """NCCL knows when the GPU starts a collective only with TORCH_NCCL_ENABLE_TIMING=1. It is -1 otherwise."""
    started = int(status["last_started_collective"])
    entered = started if started >= 0 else int(status["last_enqueued_collective"])
    return entered > max(int(status["last_completed_collective"]), 0)
