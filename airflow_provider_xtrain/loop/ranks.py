"""Messages between the ranks, over a gloo process group of their own that never touches the GPU's streams."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..run.errors import InputError
from ..runtime.common.process import say
from ..runtime.worker.session import WorkerSession


class Ranks:
    def __init__(self, session: WorkerSession | None) -> None:
        self.rank = 0
        self.size = 1
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
        timeout = None
        if session:
            self._check_against(session)
            seconds = session.context.spec.trainer_options.get("timeout_s")
            if seconds:
                timeout = timedelta(seconds=seconds)
        if self.size > 1:
            self._group = _gloo_group(timeout)
        self._flag = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._broadcast: Any = None

    def count(self, condition: bool) -> int:
        """The number of ranks on which the condition holds."""
        return sum(self.gather(int(condition)))

    def all(self, condition: bool) -> bool:
        return self.count(condition) == self.size

    def gather(self, number: int) -> list[int]:
        """Each rank's number, in the order of the ranks."""
        tensor = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        tensor[self.rank] = number
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def say(self, message: str) -> None:
        """Log a message once for all ranks."""
        if self.rank == 0:
            say(message)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._group)

    def announce(self, decide: Callable[[], bool]) -> None:
        """Send rank 0's decision. It is broadcast during the step, so `decision` does not have to wait for it."""
        if self.size > 1:
            self._receive()
            self._flag.fill_(self.rank == 0 and decide())
            self._broadcast = dist.broadcast(self._flag, 0, self._group, async_op=True)

    def decision(self, decide: Callable[[], bool]) -> bool:
        """The decision that was last announced, or False if it was already read. A single rank decides now."""
        if self.size == 1:
            return decide()
        return self._receive()

    def _receive(self) -> bool:
        if self._broadcast is None:
            return False
        self._broadcast.wait()
        self._broadcast = None
        return bool(self._flag)

    def _check_against(self, session: WorkerSession) -> None:
        if (self.rank, self.size) == (session.rank_info.rank, session.rank_info.world_size):
            return
        fix = "Call init_process_group() first" if session.context.spec.script else "Leave `trainer` at TorchTrainer"
        raise InputError(f"Loop needs torch's process group to span the workers. {fix}.")


def _gloo_group(timeout: timedelta | None) -> Any:
    """Gloo picks its interface by the host's name, which may be one that other nodes cannot reach, though NCCL can."""
    interfaces = {name for _, name in socket.if_nameindex()}
    nccl_interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if nccl_interface in interfaces:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", nccl_interface)
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise dist.DistNetworkError(
            f"Loop could not connect the workers over gloo: {error}\nIf the nodes have several network interfaces, set "
            "GLOO_SOCKET_IFNAME in runtime_env's env_vars to the one that connects them."
        ) from error
