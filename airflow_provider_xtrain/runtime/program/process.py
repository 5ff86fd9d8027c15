"""In the controller: fills a Ray program's folder, runs the program as a child process, and keeps what it wrote."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.artifacts import artifacts_path
from ...checkpoint.transfer import ignore_progress
from ...checkpoint.writer import files_named
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.logs import ignoring
from ...run.values import Json
from ..common.controller_files import ControllerFiles, ExitReport, read_value
from ..common.process import say
from ..common.script_folders import ScriptFolder, default_path
from ..worker.inputs import NodeInput
from .folder import upload_with_checksums, versions_in, written_since

END_WAIT = 15.0
"""Seconds between SIGTERM and SIGKILL."""


@dataclass(frozen=True)
class ProgramSetup:
    """What the program's process is given."""

    run_uri: str
    attempt: int
    coordinator_name: str
    runtime_env: Json
    """The controller's. With the same one, the program's workers come from the same fork servers."""

    controller_folder: str

    @property
    def files(self) -> ControllerFiles:
        return ControllerFiles(Path(self.controller_folder))


def run_program(run: Run, spec: Spec, setup: ProgramSetup) -> ExitReport:
    with ExitStack() as stack:
        # Each attempt has the same path, as programs put absolute paths into their configs.
        folder = ScriptFolder(default_path(run.journal.state.run_id, ""), setup.attempt, uuid.uuid4().hex)
        stack.callback(folder.close, keep=False)
        _fill(folder.path, spec, stack)
        shipped = versions_in(folder.path, spec.exclude)
        report = _report_of(_run_process(folder, setup), setup.files)
        if not run.journal.read().stages:
            say("The program has called no fit() of a Ray trainer or Tuner, so a retry starts it over.")
        if not spec.keeps_program_folder:
            return report
        path = artifacts_path(setup.attempt)
        written = written_since(shipped, folder.path, spec.exclude)
        upload_with_checksums(run.store, path, files_named(folder.path, written))
    return report if isinstance(report.result, Outcome) else ExitReport({**report.result, "artifacts": path})


def _fill(folder: Path, spec: Spec, until: ExitStack) -> None:
    shutil.rmtree(folder)
    code_dir = os.environ.get("XTRAIN_CODE_DIR")
    if code_dir:
        shutil.copytree(code_dir, folder, ignore=shutil.ignore_patterns("__pycache__"))
    folder.mkdir(exist_ok=True)
    for path, uri in spec.inputs.items():
        node_input = NodeInput(path, uri)
        until.callback(node_input.close)
        node_input.place(folder, lambda *_: nullcontext(ignore_progress))


def _run_process(folder: ScriptFolder, setup: ProgramSetup) -> int:
    """Returns the exit code."""
    command = [sys.executable, "-u", "-m", str(__package__), json.dumps(vars(setup))]
    process = subprocess.Popen(command, cwd=folder.path, stdin=subprocess.DEVNULL, start_new_session=True)
    folder.add_script(process.pid)
    while process.poll() is None and not setup.files.cancel.exists():
        time.sleep(0.05)
    process.terminate()
    with ignoring(subprocess.TimeoutExpired):
        process.wait(END_WAIT)
    with ignoring(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def _report_of(exit_code: int, files: ControllerFiles) -> ExitReport:
    if files.cancel.exists():
        return ExitReport(Outcome("stopped", "the program was told to stop"))
    if exit_code < 0:
        message = f"the program was killed by {signal.Signals(-exit_code).name}"
        return ExitReport(Outcome("crashed", message), crashed=True)
    result = read_value(files.program_report) or {"checkpoint": None, "best_checkpoint": None, "metrics": {}}
    if exit_code and not isinstance(result, Outcome):
        return ExitReport(Outcome("user_error", f"the program exited with code {exit_code}"))
    return ExitReport(result)
