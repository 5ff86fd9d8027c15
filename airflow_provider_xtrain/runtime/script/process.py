"""In a Ray worker: starts the script's process, passes on its output and its calls, and tells how it ended."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BufferedIOBase
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ...run.masking import masked_pieces
from ...run.outcome import KnownFailureError, Outcome, shorten
from ..coordinator.messages import RankInfo
from ..worker.context import AttemptContext
from ..worker.session import WorkerSession
from .committer import Committer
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
        self._session, self._variables = session, variables
        self._process: subprocess.Popen[bytes] | None = None
        self._committer: Committer | None = None
        self._failure: Outcome | None = None
        self._tail = b""

    def run(self, command: Command, folder: Path, committer: Committer | None) -> None:
        """Returns if the script ends by itself with exit code 0, and raises otherwise."""
        self._committer, (ours, theirs) = committer, Pipe()
        context, rank = self._session.context, self._session.rank_info.rank
        code_dir = os.environ.get("XTRAIN_CODE_DIR")
        paths = [
            str(folder) if path == code_dir else path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)
        ]
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-u", "-m", __package__, str(theirs.fileno())],
                cwd=folder,
                env={**os.environ, **self._variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        signals_file = signals_file_of(self._session.scratch, rank)
        # This process uploads the artifacts, and Ray's actor handle means nothing in the other.
        theirs_context = replace(context, spec=replace(context.spec, keep_artifacts=False), coordinator=None)  # type: ignore[arg-type]
        ours.send(Setup(theirs_context, self._session.rank_info, self._session.node, command, signals_file))
        threading.Thread(target=answer_calls, args=(ours, self._answer), daemon=True).start()
        (reader := threading.Thread(target=self._pass_on, args=(process.stdout,), daemon=True)).start()
        code = process.wait()
        reader.join(2)  # one of its children may hold the pipe open
        if failure := self._failure or self._outcome(code, recorded_signal(signals_file)):
            raise KnownFailureError(replace(failure, rank=rank))

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def record_failure(self, outcome: Outcome) -> None:
        self._failure = outcome

    def _answer(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A method of this class, of `Committer`, or of the coordinator."""
        owners = {type(one).__name__: one for one in (self, self._committer)}
        owner = owners.get(method.__qualname__.partition(".")[0])
        return (
            method(owner, *args, **kwargs) if owner else self._session.context.coordinator.call(method, *args, **kwargs)
        )

    def _pass_on(self, output: BufferedIOBase) -> None:
        for piece in masked_pieces(output):
            self._tail = (self._tail + piece)[-_TAIL_BYTES:]
            with suppress(OSError):  # a full disk must not stop the reading, or the script would block in `print`
                sys.stdout.buffer.write(piece)
                sys.stdout.buffer.flush()

    def _outcome(self, code: int, handled_signal: int | None) -> Outcome | None:
        tail = shorten(self._tail.decode(errors="replace"))
        if code < 0:
            hint = ", which the kernel sends when memory runs out" if code == -signal.SIGKILL else ""
            return Outcome("crashed", f"the script was killed by {signal.Signals(-code).name}{hint}", tail)
        if handled_signal:
            return Outcome("crashed", f"the script exited after {signal.Signals(handled_signal).name}", tail)
        return Outcome("user_error", f"the script exited with code {code}", tail) if code else None
