"""The script's process, which a Ray worker starts. It reaches the coordinator through that worker."""

import atexit
import functools
import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, cast

from ...run.leases.secrets import PAD_VARIABLE
from ...run.logs import ignoring, use_log_level_of_environment
from ...run.masking import start_masking
from ..common.process import end_with_the_parent
from ..common.user_code import error_behind
from ..worker.session import WorkerSession
from .commits.events import ScriptEvents
from .main import run_as_main
from .pipe import Caller
from .process import Setup
from .signals import record_signals, recorded_signal

EXIT_GRACE = 10.0
"""Seconds within which a script that has raised must exit. Its threads or process group may never end."""


class _ParentsEvents:
    """Passes each call of a method of `ScriptEvents` on to the worker's object."""

    def __init__(self, parent: Caller) -> None:
        self._parent = parent

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._parent.call, getattr(ScriptEvents, name))


def _take_connection() -> Connection:
    """The connection to the worker arrives as standard input. The script gets an empty one instead."""
    connection = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection


def main() -> None:
    os.setpgid(0, 0)
    use_log_level_of_environment()
    end_with_the_parent()  # `Caller` does so too, but its thread cannot run while native code is stuck with the GIL
    connection = _take_connection()
    setup: Setup = connection.recv()
    parent = Caller(connection)
    record_signals(setup.signals_file)
    start_masking(os.environ.get(name, "") for name in (*setup.context.spec.secret_env, PAD_VARIABLE))
    session = WorkerSession(replace(setup.context, coordinator=parent), setup.rank_info, setup.node)
    events = cast(ScriptEvents, _ParentsEvents(parent))
    hooks = ExitStack()
    atexit.register(hooks.close)  # it runs after those that the script registers
    try:
        session.begin(has_joined=True)
        run_as_main(setup.command, session, events, hooks)
        if not recorded_signal(setup.signals_file):
            session.flush()
    except BaseException as error:
        cause = None if recorded_signal(setup.signals_file) else error_behind(error)
        if cause:
            events.script_raised(session.fail(cause))
        else:
            with ignoring(Exception):
                session.wait()
        timer = threading.Timer(EXIT_GRACE, os._exit, [1])
        timer.daemon = True
        timer.start()
        if isinstance(error, SystemExit):
            raise
        sys.exit(1)


if __name__ == "__main__":
    main()
