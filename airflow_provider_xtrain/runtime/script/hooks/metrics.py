"""Collects rank 0's metrics: from TensorBoard's writers, from printed lines, and from the frameworks' hooks."""

import functools
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from ....run.logs import ignoring
from ....run.values import plain_metrics
from ...common.after_import import after_import
from ...worker.session import WorkerSession
from ..commits.events import ScriptEvents
from ..commits.metrics import LoggedMetrics
from ..commits.shared import SharedState
from .wrapping import wrapping

SEND_EVERY = 0.5
_TENSORBOARD_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_LONGEST_LINE = 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*(e[-+]?\d+)?|\.\d+(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class MetricLog:
    def __init__(self, session: WorkerSession, events: ScriptEvents, shared: SharedState) -> None:
        self._session = session
        self._events = events
        self._shared = shared
        self._pid = os.getpid()
        self._lines: list[LoggedMetrics] = []
        self._lock = threading.Lock()
        self._sent_at = 0.0
        self._times_logged: Counter[str] = Counter()

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record a line of metrics. `step` is the script's own, if it gives one."""
        if self._session.rank_info.rank != 0 or os.getpid() != self._pid or not metrics:
            return
        self._shared.has_metric_source = True
        has_stepped = self._shared.begun > 0 or self._shared.has_framework
        step_of_weights = self._shared.step if has_stepped else step
        if step is None:
            step = self._shared.step + self._count_without_an_optimizer(metrics)
        with self._lock:
            self._lines.append(LoggedMetrics(step, plain_metrics(metrics), step_of_weights))
        if not has_stepped or time.monotonic() - self._sent_at > SEND_EVERY:
            self.send()

    def is_due(self) -> bool:
        """Whether lines wait that should be sent now. A sweep's scheduler needs each at once."""
        if not self._lines:
            return False
        return time.monotonic() - self._sent_at > SEND_EVERY or bool(self._session.context.trial)

    def take(self) -> list[LoggedMetrics]:
        with self._lock:
            lines = self._lines
            self._lines = []
        if lines:
            self._sent_at = time.monotonic()
        return lines

    def send(self) -> None:
        lines = self.take()
        if lines:
            self._events.log(lines)

    def _count_without_an_optimizer(self, metrics: Mapping[str, Any]) -> int:
        """A script without torch has no steps to count, so a metric's values are numbered instead."""
        if "torch" in sys.modules:
            return 0
        self._times_logged.update(metrics.keys())
        return max(self._times_logged[name] for name in metrics)


@contextmanager
def reading_tensorboard(log: MetricLog, shared: SharedState) -> Iterator[None]:
    """Wrap the calls of TensorBoard's writers, as a value may reach their file only two minutes later."""

    def record(name: str, value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
        if shared.has_framework:  # its own hook logs these values
            return
        with ignoring(TypeError, ValueError):
            if hasattr(value, "item"):
                value = value.item()
            step = None if global_step is None else int(global_step)
            log.log({str(name): float(value)}, step)

    def add_scalar(
        original: Callable[..., Any], writer: Any, tag: str, scalar_value: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(writer, tag, scalar_value, *args, **kwargs)
        record(tag, scalar_value, *args, **kwargs)

    def add_scalars(
        original: Callable[..., Any], writer: Any, main_tag: str, tag_scalar_dict: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(writer, main_tag, tag_scalar_dict, *args, **kwargs)
        for tag, value in tag_scalar_dict.items():
            record(f"{main_tag}/{tag}", value, *args, **kwargs)

    def wrap(module: str) -> None:
        shared.has_metric_source = True
        stack.enter_context(wrapping(sys.modules[module].SummaryWriter, "add_scalar", add_scalar))
        stack.enter_context(wrapping(sys.modules[module].SummaryWriter, "add_scalars", add_scalars))

    with ExitStack() as stack:
        for module in _TENSORBOARD_MODULES:
            stack.enter_context(after_import(module, functools.partial(wrap, module)))
        yield


@contextmanager
def reading_printed_lines(log: MetricLog, patterns: Mapping[str, str]) -> Iterator[None]:
    """Apply `metric_patterns` in the script's own process, which alone knows at which step a line is printed."""
    streams = sys.stdout, sys.stderr
    if patterns:
        sys.stdout, sys.stderr = (_ReadOutput(stream, log, patterns) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


class _ReadOutput:
    def __init__(self, stream: TextIO, log: MetricLog, patterns: Mapping[str, str]) -> None:
        self._stream = stream
        self._log = log
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._unfinished_line = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        if not threading.current_thread().name.startswith("xtrain"):  # without a cluster, the task's log is printed too
            *lines, rest = re.split(r"[\r\n]", self._unfinished_line + text)
            self._unfinished_line = rest[:_LONGEST_LINE]
            for line in lines:
                self._read(_COLOUR.sub("", line[:_LONGEST_LINE]))
        return count

    def _read(self, line: str) -> None:
        metrics = {}
        step = None
        for name, pattern in self._patterns.items():
            found = pattern.search(line)
            if found is None:
                continue
            value_group = 2 if pattern.groupindex.get("step") == 1 else 1
            number = _NUMBER.match((found[value_group] or "").strip())  # `\S+` also takes a comma that follows
            if number:
                metrics[name] = float(number[0].replace("_", ""))
            if (found.groupdict().get("step") or "").isdecimal():
                step = int(found["step"])
        self._log.log(metrics, step)
