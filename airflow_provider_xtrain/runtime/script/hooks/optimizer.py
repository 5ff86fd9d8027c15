"""The hook before each step of a torch optimizer. Training goes on there, so any save before it is over."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...worker.optimizer_hook import before_each_optimizer_step
from ..commits.events import LOADED_BY_STEP, ScriptEvents
from ..commits.shared import SharedState
from ..folder.rules import FolderRules
from .inotify import FolderWatcher
from .metrics import MetricLog

_SAVING_MODULES = ("torch.serialization", "torch.distributed.checkpoint", "safetensors")
_WAITS_FOR_A_QUEUE = (queue.Queue.get.__code__, queue.Queue.put.__code__)


class OptimizerSteps:
    def __init__(self, rules: FolderRules, events: ScriptEvents, shared: SharedState, metrics: MetricLog) -> None:
        self._rules = rules
        self._events = events
        self._shared = shared
        self._metrics = metrics
        self._pid = os.getpid()
        self._watcher: FolderWatcher | None = None
        self._in_this_step: set[int] = set()
        self._lasting_threads: set[threading.Thread] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with before_each_optimizer_step(self._before_step):
                yield
        finally:
            if self._watcher:
                self._watcher.close()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        """Count a step of the training. It may step several optimizers, so the next begins when one steps again."""
        if os.getpid() != self._pid or _only_makes_state():
            return
        if self._in_this_step and id(optimizer) not in self._in_this_step:
            self._in_this_step.add(id(optimizer))
            return
        self._in_this_step = {id(optimizer)}
        if self._watcher is None:
            self._watcher = FolderWatcher(self._rules)
            self._lasting_threads = self._threads_that_may_save()
        shared = self._shared
        shared.begun += 1
        has_written = self._watcher.may_have_saved()
        is_wanted = shared.begun >= shared.pause_at or shared.begun <= LOADED_BY_STEP
        if has_written or is_wanted or self._metrics.is_due():
            self._count_parameters(optimizer)
            shared.has_writing_thread = bool(self._threads_that_may_save() - self._lasting_threads)
            self._events.before_step(has_written, self._metrics.take())
        shared.step += 1

    def _count_parameters(self, optimizer: Any) -> None:
        """Frozen parameters have no gradient, and a save may leave them out."""
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        trained = sum(tensor.numel() for tensor in tensors if tensor.grad is not None)
        self._shared.parameters = min(filter(None, (trained, self._shared.parameters)), default=0)

    def _threads_that_may_save(self) -> set[threading.Thread]:
        """The other threads that run the user's code or torch's saving, and do not wait at a queue."""
        frames = sys._current_frames()  # noqa: SLF001
        others = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
        return {thread for thread in others if self._may_be_saving(frames.get(thread.ident or 0))}

    def _may_be_saving(self, innermost: FrameType | None) -> bool:
        if innermost is None:
            return False
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        if any(frame.f_code in _WAITS_FOR_A_QUEUE for frame in frames):
            return False
        in_users_code = any(frame.f_code.co_filename.startswith(str(self._rules.path)) for frame in frames)
        return in_users_code or any(frame.f_globals.get("__name__", "").startswith(_SAVING_MODULES) for frame in frames)


def _only_makes_state() -> bool:
    """Whether torch.distributed.checkpoint is stepping an optimizer to make its state, within a save or a load."""
    frame: FrameType | None = sys._getframe(2)  # noqa: SLF001
    for _ in range(5):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return True
        frame = frame.f_back
    return False
