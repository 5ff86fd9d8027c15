"""What a script's process and its worker both know. It is in memory that they share, so a step needs no call."""

import ctypes
import mmap
from pathlib import Path

_NUMBERS = ("begun", "pause_at", "step", "parameters")
_FLAGS = ("has_writing_thread", "has_metric_source", "has_framework", "framework_should_save", "reports_itself")


class SharedState(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int64) for name in _NUMBERS), *((name, ctypes.c_bool) for name in _FLAGS))

    begun: int
    """How many optimizer steps this process has begun."""
    pause_at: int
    """The script waits at a step once `begun` has reached this."""
    step: int
    """How far the training is: the framework's step, or else the optimizer steps of all attempts."""
    parameters: int
    """The fewest parameters that an optimizer was seen to train. It is 0 until one was."""

    has_writing_thread: bool
    has_metric_source: bool
    has_framework: bool
    """Whether Transformers or Lightning has begun to train."""
    framework_should_save: bool
    """Whether the job wants a save, for a stop or a drained node. It is set on all ranks at the same step."""
    reports_itself: bool
    """Whether the script makes its own checkpoints, with `Loop` or `ray.train.report`."""

    @classmethod
    def in_file(cls, file: Path) -> "SharedState":
        with file.open("a+b") as opened:
            opened.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(opened.fileno(), 0))
