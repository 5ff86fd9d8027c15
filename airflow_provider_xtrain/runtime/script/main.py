"""Runs the script as `__main__` in this process."""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ..common.after_import import after_import
from ..worker.learning_rate import checking_learning_rate
from ..worker.session import WorkerSession
from .file_events import watching_files
from .frameworks import SaveEvents, framework_callbacks
from .matches import Matches


@dataclass(frozen=True)
class Command:
    script: str
    args: list[str]
    matches: Matches | None
    is_given_the_checkpoint: bool


def run_as_main(command: Command, session: WorkerSession, saves: SaveEvents | None, until: ExitStack) -> None:
    """The hooks stay until `until` is closed, as the script's threads and `atexit` functions may still save."""
    until.enter_context(serving_ray_train(session))
    until.enter_context(checking_learning_rate(session))
    until.enter_context(framework_callbacks(session, saves))
    if command.matches:
        until.enter_context(watching_files(command.matches))
    if command.is_given_the_checkpoint:
        session.start_reader()
    module = command.script.removeprefix("-m ") if command.script.startswith("-m ") else None
    sys.argv = [command.script, *command.args]
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.abspath(command.script)))
    # runpy's public functions put `__main__` back as they return, and a thread could then not pickle its classes.
    until.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    sys.modules["__main__"] = main = ModuleType("__main__")
    try:
        if module:  # as `python -m` does
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]  # noqa: SLF001
        else:
            sys.argv[0] = main.__file__ = path = os.path.abspath(command.script)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as error:
        if error.code:
            raise


@contextmanager
def serving_ray_train(session: WorkerSession) -> Iterator[None]:
    with ExitStack() as stack:

        def serve() -> None:
            from .ray_train_api import serve_ray_train

            serve_ray_train(session, stack)

        stack.enter_context(after_import("ray.train", serve))
        yield
