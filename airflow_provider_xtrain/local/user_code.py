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
    """It begins the session, and finishes or fails it. Without a `function`, the spec names what to run."""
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
    """A copy, so that a file which would not reach the cluster is missing here too."""
    os.environ.pop("XTRAIN_CODE_DIR", None)
    if request.code:
        with zipfile.ZipFile(io.BytesIO(request.code.data)) as archive:
            archive.extractall(folder := str(session.scratch / "code"))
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
        """It cannot be killed. Its next optimizer step raises instead."""


def _wait_for_threads(others: set[threading.Thread]) -> None:
    """As Python does before it exits, since they may still be saving. A pool's threads never end, but go idle."""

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
    (folder := session.scratch / "work").mkdir()
    os.chdir(folder)
    session.use_working_folder(folder)
    has_torch_trainer = "torch" in (spec.trainer or "torch").lower()
    with serving_ray_train(session), after_import("torch", _start_process_group if has_torch_trainer else lambda: None):
        train = (
            as_function(function, spec.entrypoint, "entrypoint")
            if function
            else load_function(spec.entrypoint, "entrypoint")
        )
        with monitoring(session.context, session.rank_info):
            call_function(train, copy.deepcopy(spec.config))
        session.finish()


def _start_process_group() -> None:
    """As `TorchTrainer` does, also for one worker."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]


@contextmanager
def _restoring_the_process() -> Iterator[None]:
    variables, folder, path, argv = dict(os.environ), os.getcwd(), list(sys.path), sys.argv
    had_process_group = _has_process_group()
    try:
        yield
    finally:
        if _has_process_group() and not had_process_group:
            sys.modules["torch.distributed"].destroy_process_group()
        for name, module in list(sys.modules.items()):  # they were imported from a copy that is about to be deleted
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(scratch_root().resolve())):
                del sys.modules[name]
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(folder)
        sys.path[:], sys.argv = path, argv


def _has_process_group() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()
