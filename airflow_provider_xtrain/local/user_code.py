"""Gives the user's code what it would have on a cluster's worker, and afterwards puts this process back as it was."""

import copy
import io
import os
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..launch.request import JobRequest
from ..run.masking import start_masking
from ..runtime.common.after_import import after_import
from ..runtime.common.scratch import scratch_root
from ..runtime.common.script_folders import ScriptFolder
from ..runtime.common.user_code import as_function, call_function, load_function
from ..runtime.script.commits.events import ScriptEvents
from ..runtime.script.hooks.ray_train import serving_ray_train
from ..runtime.script.main import Command, run_as_main
from ..runtime.script.rank import run_script
from ..runtime.script.signals import record_signals, recorded_signal, signals_file_of
from ..runtime.script.torchrun import torchrun_variables
from ..runtime.worker.rank_monitor import monitoring
from ..runtime.worker.session import WorkerSession

Function = Callable[..., Any]


def run_user_code(session: WorkerSession, request: JobRequest, function: Function | None) -> None:
    """Begin the session, run the code, and finish or fail the session. With no `function`, the spec names the code."""
    with _restoring_the_process():
        try:
            os.environ.update(request.runtime_env.get("env_vars", {}))
            start_masking(os.environ.get(name, "") for name in request.spec.secret_env)
            _unpack_code(session, request)
            session.begin()
            os.environ.update(torchrun_variables(session, "127.0.0.1"))
            if request.spec.script:
                run_script(session, _InThisProcess(session))
            else:
                _run_function(session, function)
        except BaseException as error:
            session.fail(error)
            raise


def _unpack_code(session: WorkerSession, request: JobRequest) -> None:
    """The code runs from a copy, so that a file which would not reach the cluster is missing here too."""
    os.environ.pop("XTRAIN_CODE_DIR", None)
    if request.code:
        folder = str(session.scratch / "code")
        with zipfile.ZipFile(io.BytesIO(request.code.data)) as archive:
            archive.extractall(folder)
        os.environ["XTRAIN_CODE_DIR"] = folder
        sys.path.insert(0, folder)


class _InThisProcess:
    def __init__(self, session: WorkerSession) -> None:
        self._session = session

    def run(self, command: Command, folder: ScriptFolder, events: ScriptEvents) -> None:
        os.chdir(folder.path)
        signals_file = signals_file_of(self._session.scratch, 0)
        with ExitStack() as hooks:
            if threading.current_thread() is threading.main_thread():
                earlier = signal.set_wakeup_fd(-1)
                hooks.callback(os.close, record_signals(signals_file))
                hooks.callback(signal.set_wakeup_fd, earlier)
            others = set(threading.enumerate())
            run_as_main(command, self._session, events, hooks)
            _wait_for_threads(others)
        number = recorded_signal(signals_file)
        if number:  # it may have been in the middle of a save
            raise KeyboardInterrupt(f"the script exited after {signal.Signals(number).name}")
        self._session.flush()

    def kill(self) -> None:
        """A script in this process cannot be killed. Its next optimizer step raises instead."""


def _wait_for_threads(others: set[threading.Thread]) -> None:
    """Wait for the script's threads, which may still be saving, as Python does. A pool's never end, but go idle."""

    def is_working(thread: threading.Thread) -> bool:
        frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001
        if frame is None or thread.daemon or type(thread).__name__.endswith("ExecutorManagerThread"):
            return False
        return bool(frame.f_globals.get("__name__") != "concurrent.futures.thread")

    while True:
        time.sleep(0.05)  # first, so that a pool's thread takes up what it was just given
        if not any(map(is_working, set(threading.enumerate()) - others)):
            return


def _run_function(session: WorkerSession, function: Function | None) -> None:
    spec = session.context.spec
    folder = session.scratch / "work"
    folder.mkdir()
    os.chdir(folder)
    session.use_working_folder(folder)
    has_torch_trainer = "torch" in (spec.trainer or "torch").lower()
    set_up_torch = _start_process_group if has_torch_trainer else lambda: None
    with serving_ray_train(session), after_import("torch", set_up_torch):
        if function:
            train = as_function(function, spec.entrypoint, "entrypoint")
        else:
            train = load_function(spec.entrypoint, "entrypoint")
        with monitoring(session.context, session.rank_info):
            call_function(train, copy.deepcopy(spec.config))
        session.finish()


def _start_process_group() -> None:
    """Start a process group, as `TorchTrainer` does even for one worker."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]


@contextmanager
def _restoring_the_process() -> Iterator[None]:
    variables = dict(os.environ)
    folder = os.getcwd()
    path = list(sys.path)
    argv = sys.argv
    had_process_group = _has_process_group()
    try:
        yield
    finally:
        if _has_process_group() and not had_process_group:
            sys.modules["torch.distributed"].destroy_process_group()
        scratch = str(scratch_root().resolve())
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if str(file).startswith(scratch):  # it was imported from a copy that is about to be deleted
                del sys.modules[name]
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(folder)
        sys.path[:] = path
        sys.argv = argv


def _has_process_group() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()
