"""Tells what a rank's training thread is waiting for."""

import json
import sys
import traceback
from itertools import takewhile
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

_CALLS_THAT_USE_GLOO = ("torch.autograd", "torch.distributed", "torch.nn.parallel")


def waiting_for(thread_id: int | None) -> WaitingFor:
    modules = _modules_on_stack(thread_id)

    def is_in(prefixes: tuple[str, ...], among: list[str] = modules) -> bool:
        return any(module.startswith(prefixes) for module in among)

    if is_in(_CALLS_TO_OTHER_RANKS) or _has_open_collective("_dump_nccl_trace_json"):
        return "other ranks"
    # gloo ends collectives out of order, so its counts can say for long that one is open.
    if is_in(_CALLS_THAT_USE_GLOO) and _has_open_collective("_dump_fr_trace_json"):
        return "other ranks"
    # Ray's own frames are at the bottom of every worker's stack, below ours.
    above_ours = list(takewhile(lambda module: not module.startswith(_OURS), modules))
    if is_in(_CALLS_TO_RAY, above_ours):
        return "Ray"
    return None


def _modules_on_stack(thread_id: int | None) -> list[str]:
    """The module of each frame, innermost first."""
    innermost = sys._current_frames().get(thread_id or 0)  # noqa: SLF001
    if innermost is None:
        return []
    return [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(innermost)]


def _has_open_collective(flight_recorder: str) -> bool:
    """torch's flight recorder also knows the collectives that native code starts, as in a backward pass."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), flight_recorder, None)
    if dump is None:
        return False
    with ignoring(TypeError, KeyError, RuntimeError):  # the function is private, and may change
        groups = json.loads(dump(False, False)).get("pg_status", {})
        return any(map(_is_behind, groups.values()))
    return False


def _is_behind(status: dict[str, str]) -> bool:
    """NCCL knows when the GPU starts a collective only with TORCH_NCCL_ENABLE_TIMING=1. It is -1 otherwise."""
    started = int(status["last_started_collective"])
    entered = started if started >= 0 else int(status["last_enqueued_collective"])
    return entered > max(int(status["last_completed_collective"]), 0)
