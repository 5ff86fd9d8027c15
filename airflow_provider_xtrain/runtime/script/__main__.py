"""The script's process, which a Ray worker starts. It reaches the coordinator through that worker."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from ...run.masking import start_masking
from ...run.secrets import PAD_VARIABLE
from ...run.values import Json
from ..worker.session import WorkerSession
from .committer import Committer
from .main import run_as_main
from .pipe import Caller
from .process import ScriptProcess, Setup
from .signals import record_signals, recorded_signal

EXIT_GRACE = 10.0
"""For a script that has raised, whose threads or process group may never end."""
_PR_SET_PDEATHSIG = 1


class _ParentsCommitter:
    def __init__(self, parent: Caller) -> None:
        self._parent = parent

    def hooks_installed(self) -> None:
        self._parent.call(Committer.hooks_installed)

    def save_began(self) -> None:
        self._parent.call(Committer.save_began)

    def save_ended(self, metrics: Json) -> None:
        self._parent.call(Committer.save_ended, metrics)


def _end_with_the_parent() -> None:
    """`Caller` does so too, but its thread cannot run while native code is stuck with the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def main(connection: Connection, until_exit: ExitStack) -> None:
    _end_with_the_parent()
    setup: Setup = connection.recv()
    parent = Caller(connection)
    record_signals(setup.signals_file)
    start_masking(os.environ.get(name, "") for name in (*setup.context.spec.secret_env, PAD_VARIABLE))
    session = WorkerSession(replace(setup.context, coordinator=parent), setup.rank_info, setup.node)
    try:
        session.begin(has_joined=True)
        run_as_main(setup.command, session, _ParentsCommitter(parent) if setup.command.matches else None, until_exit)
        if not recorded_signal(setup.signals_file):
            session.flush()
    except BaseException as error:
        if isinstance(error, SystemExit) or recorded_signal(setup.signals_file):
            with suppress(Exception):
                session.wait()
        else:
            parent.call(ScriptProcess.record_failure, session.fail(error))
        (timer := threading.Timer(EXIT_GRACE, os._exit, [1])).daemon = True
        timer.start()
        if isinstance(error, SystemExit):
            raise
        sys.exit(1)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _hooks = ExitStack()
    main(Connection(int(sys.argv[1])), _hooks)
