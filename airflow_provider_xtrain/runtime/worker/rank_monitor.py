"""Tells the coordinator every few seconds whether this rank steps, works or waits."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from ...run.logs import ignoring
from ..common.hang_floor import work_period
from ..common.usage import Usage, cpu_seconds_of_thread, descendants_of, usage_of
from ..coordinator.health import Health
from ..coordinator.messages import RankInfo, RankStatus
from .context import AttemptContext
from .optimizer_hook import before_each_optimizer_step
from .waiting import WaitingFor, waiting_for

SAMPLE_EVERY = 0.1
_BUSY_THREAD_SHARE = 0.01


@contextmanager
def monitoring(
    context: AttemptContext, rank_info: RankInfo, find_thread: Callable[[], threading.Thread | None] = lambda: None
) -> Iterator[None]:
    """`find_thread` returns the thread that runs the user's code, if that is not this one."""
    caller = threading.current_thread()
    monitor = RankMonitor(context, rank_info, lambda: find_thread() or caller)
    threading.Thread(target=monitor.run, daemon=True, name="xtrain-monitor").start()
    try:
        with before_each_optimizer_step(monitor.count_step):
            yield
    finally:
        monitor.ended.set()


class RankMonitor:
    def __init__(self, context: AttemptContext, rank_info: RankInfo, thread: Callable[[], threading.Thread]) -> None:
        self.ended = threading.Event()
        self._context = context
        self._rank_info = rank_info
        self._thread = thread
        self._steps = 0
        self._optimizer = 0
        """The id of the optimizer whose steps are counted. One step of a training may step several."""
        self._other_steps = 0
        self._learning_rate: Any = None
        self._samples: dict[int, list[bool]] = defaultdict(list)
        """By step, since the last status: whether the rank was waiting for the others at each sample."""
        self._idle_since: tuple[Usage, Usage, float] | None = None
        """The usage of this process, of its descendants and of its training thread, once it has stopped stepping."""

    def count_step(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) != self._optimizer:
            self._other_steps += 1
            if self._steps and self._other_steps < 100:
                return
            self._optimizer = id(optimizer)  # the first one, or one that has replaced it
        self._steps += 1
        self._other_steps = 0
        self._learning_rate = optimizer.param_groups[0].get("lr")

    def run(self) -> None:
        period = max(2.0, self._rank_info.world_size / 128)  # this bounds the coordinator's calls per second
        if isinstance(self._context.spec.stall_timeout, (int, float)):
            period = min(period, self._context.spec.stall_timeout / 4)
        pause = SAMPLE_EVERY if self._rank_info.world_size > 1 else period
        sent_at = time.monotonic()
        sent_steps = 0, 0
        with ignoring(Exception):  # if the coordinator is gone, the next call that matters says so
            while not self.ended.wait(pause):
                waiting = waiting_for(self._thread().ident)
                self._samples[self._steps].append(waiting == "other ranks")
                if time.monotonic() - sent_at >= period:
                    steps = self._steps, self._other_steps
                    status = self._status(waiting, has_stepped=steps != sent_steps)
                    self._context.coordinator.call(Health.record_status, self._rank_info, status)
                    sent_at = time.monotonic()
                    sent_steps = steps

    def _status(self, waiting: WaitingFor, has_stepped: bool) -> RankStatus:
        samples = self._samples
        self._samples = defaultdict(list)
        if has_stepped:
            self._idle_since = None
        rate = self._learning_rate
        is_on_host = isinstance(rate, (int, float)) or getattr(rate, "is_cpu", False)  # a GPU's value may never come
        return RankStatus(
            steps=self._steps,
            has_stepped=has_stepped,
            is_working=not has_stepped and self._is_working(waiting),
            is_waiting=waiting == "other ranks",
            waiting_shares=[fmean(of_step) for of_step in samples.values()],
            learning_rate=float(rate) if is_on_host else None,
        )

    def _is_working(self, waiting: WaitingFor) -> bool:
        """It is judged once in each `work_period`, as an idle process has short bursts of activity too."""
        if waiting == "Ray":  # the work is done in other processes
            return True
        earlier = self._idle_since
        if earlier and time.monotonic() - earlier[0].time < work_period():
            return False
        own = usage_of([os.getpid()])
        children = usage_of(descendants_of(os.getpid()))
        thread_seconds = cpu_seconds_of_thread(self._thread().native_id)
        self._idle_since = usage_of([os.getpid()]), children, thread_seconds  # again, as reading /proc counts too
        if earlier is None:
            return False
        if children.is_busy_since(earlier[1]):
            return True
        if waiting:  # NCCL keeps a CPU busy while it waits
            return False
        thread_share = (thread_seconds - earlier[2]) / (own.time - earlier[0].time)
        return own.is_busy_since(earlier[0]) or thread_share > _BUSY_THREAD_SHARE
