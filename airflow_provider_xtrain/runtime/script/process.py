"""In a Ray worker: starts the script's process, passes on its output and its calls, and tells how it ended."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from io import BufferedIOBase
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ...run.failures.outcome import KnownFailureError, Outcome, shorten
from ...run.logs import ignoring
from ...run.masking import masked_pieces
from ..common.script_folders import ScriptFolder
from ..coordinator.messages import RankInfo
from ..forkserver.messages import ForkedProcess
from ..forkserver.scripts import fork_script
from ..worker.context import AttemptContext
from ..worker.session import WorkerSession
from .commits.events import ScriptEvents
from .main import Command
from .pipe import answer_calls
from .signals import recorded_signal, signals_file_of

_TAIL_BYTES = 4000


@dataclass(frozen=True)
class Setup:
    """What the script's process is sent first."""

    context: AttemptContext
    rank_info: RankInfo
    node: str
    command: Command
    signals_file: Path


class ScriptProcess:
    def __init__(self, session: WorkerSession, variables: Mapping[str, str]) -> None:
        self._session = session
        self._variables = variables
        self._process: subprocess.Popen[bytes] | ForkedProcess | None = None
        self._tail = b""

    def run(self, command: Command, folder: ScriptFolder, events: ScriptEvents) -> None:
        """Returns if the script ends by itself with exit code 0, and raises otherwise."""
        context = self._session.context
        rank = self._session.rank_info.rank
        ours, theirs = Pipe()
        read_end, write_end = os.pipe()
        with theirs, open(write_end, "wb"):
            self._process = process = self._start(command, [theirs.fileno(), write_end, write_end])
        events.writers.pid = process.pid
        folder.add_script(process.pid)
        signals_file = signals_file_of(self._session.scratch, rank)
        # This process uploads the artifacts, and Ray's actor handle means nothing in the script's process.
        script_spec = replace(context.spec, keep_artifacts=False)
        script_context = replace(context, spec=script_spec, coordinator=None)  # type: ignore[arg-type]
        ours.send(Setup(script_context, self._session.rank_info, self._session.node, command, signals_file))
        threading.Thread(target=answer_calls, args=(ours, partial(self._answer, events)), daemon=True).start()
        reader = threading.Thread(target=self._pass_on, args=(open(read_end, "rb"),), daemon=True)  # noqa: SIM115
        reader.start()
        code = process.wait()
        reader.join(0.2 if code < 0 else 2)  # one of its children may hold the pipe open
        failure = events.scripts_failure or self._outcome(code, recorded_signal(signals_file))
        if failure:
            raise KnownFailureError(replace(failure, rank=rank))

    def kill(self) -> None:
        process = self._process
        self._process = None
        if process:
            process.kill()  # it leads a process group only once it has started up
            with ignoring(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def _start(self, command: Command, streams: list[int]) -> subprocess.Popen[bytes] | ForkedProcess:
        """The process's standard input is its connection to this one."""
        folder = str(command.rules.path)
        code_dir = os.environ.get("XTRAIN_CODE_DIR")
        own_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [folder if path == code_dir else path for path in own_paths]
        variables = {**os.environ, **self._variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        forked = fork_script(command.script, __package__, folder, variables, streams)
        if forked:
            return forked
        stdin, stdout, stderr = streams
        arguments = [sys.executable, "-u", "-m", __package__]
        return subprocess.Popen(arguments, cwd=folder, env=variables, stdin=stdin, stdout=stdout, stderr=stderr)

    def _answer(self, events: ScriptEvents, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `events`, or of the coordinator."""
        if method in vars(ScriptEvents).values():
            return method(events, *args, **kwargs)
        return self._session.context.coordinator.call(method, *args, **kwargs)

    def _pass_on(self, output: BufferedIOBase) -> None:
        with output:
            for piece in masked_pieces(output):
                self._tail = (self._tail + piece)[-_TAIL_BYTES:]
                with ignoring(OSError):  # a full disk must not stop the reading, or the script would block in `print`
                    sys.stdout.buffer.write(piece)
                    sys.stdout.buffer.flush()

    def _outcome(self, code: int, handled_signal: int | None) -> Outcome | None:
        tail = shorten(self._tail.decode(errors="replace"))
        if code < 0:
            hint = ", which the kernel sends when memory runs out" if code == -signal.SIGKILL else ""
            return Outcome("crashed", f"the script was killed by {signal.Signals(-code).name}{hint}", tail)
        if handled_signal:
            return Outcome("crashed", f"the script exited after {signal.Signals(handled_signal).name}", tail)
        if code == 0:
            return None
        last_line = tail.strip().rpartition("\n")[2].strip()
        return Outcome("user_error", f"the script exited with code {code}: {last_line}".removesuffix(": "), tail)
