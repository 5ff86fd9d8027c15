"""What the ranks tell each other, on a group of their own that never touches the GPU's streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..run.errors import InputError
from ..runtime.worker.session import WorkerSession


class Ranks:
    def __init__(self, session: WorkerSession | None) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        if session and (self.rank, self.size) != (session.rank_info.rank, session.rank_info.world_size):
            raise InputError("Loop needs torch's process group to span the workers. Leave `trainer` at TorchTrainer.")
        self._group = dist.new_group(backend="gloo") if self.size > 1 else None
        self._news = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._underway: Any = None

    def agree(self, number: int) -> int:
        """Rank 0's number."""
        carrier = torch.tensor([number], device="cpu")
        if self.size > 1:
            dist.broadcast(carrier, 0, self._group)
        return int(carrier)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)

    def announce(self, decide: Callable[[], bool]) -> None:
        """Send rank 0's decision. It travels during the step, so `decision` does not have to wait for it."""
        if self.size > 1:
            self.settle()
            self._news.fill_(self.rank == 0 and decide())
            self._underway = dist.broadcast(self._news, 0, self._group, async_op=True)

    def decision(self, decide: Callable[[], bool]) -> bool:
        """What was last announced, once. A rank that is alone decides on the spot."""
        return self.settle() if self.size > 1 else decide()

    def settle(self) -> bool:
        underway, self._underway = self._underway, None
        if underway is None:
            return False
        underway.wait()
        return bool(self._news)
