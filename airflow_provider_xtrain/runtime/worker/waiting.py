"""Tells what a rank's training thread is waiting for."""

import json
import sys
import traceback
from typing import Literal

from ...run.logs import ignoring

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
    recorders = [getattr(library, name, None) for name in _FLIGHT_RECORDERS]
    for dump in filter(None, recorders):
        with ignoring(TypeError, KeyError, RuntimeError):  # the functions are private, and may change
            groups = json.loads(dump(False, False)).get("pg_status", {})
            # Collectives can end out of order, so the counts only say that one may be open.
            if any(map(_may_have_open_collective, groups.values())) and json.loads(dump(True, True)).get("entries"):
                return True
    return False


def _may_have_open_collective(status: dict[str, str]) -> bool:
    """NCCL knows when the GPU starts a collective only with TORCH_NCCL_ENABLE_TIMING=1. It is -1 otherwise."""
    started = int(status["last_started_collective"])
    entered = started if started >= 0 else int(status["last_enqueued_collective"])
    return entered > max(int(status["last_completed_collective"]), 0)
