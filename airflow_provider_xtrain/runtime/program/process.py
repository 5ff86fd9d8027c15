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
from ...checkpoint.ref import check_warm_start
from ...checkpoint.transfer import ignore_progress
from ...checkpoint.writer import files_named
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.logs import ignoring
from ...run.values import Json
from ..common.exit_report import ExitReport
from ..common.process import ACCESS, say
from ..common.script_folders import ScriptFolder, default_path
from ..common.user_code import check_script
from ..worker.inputs import NodeInput
from .folder import upload_with_checksums, versions_in, written_since

KILLED = "the program was killed by "
"""How the message begins if the program's process has crashed, so that it may be started again."""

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

    cancel_file: str
    """Once this exists, the program must end."""

    @property
    def report_file(self) -> Path:
        """The program's process keeps this file up to date with the result that the attempt has if it exits now."""
        return Path(f"{self.cancel_file}-report.json")


def run_program(run: Run, spec: Spec, setup: ProgramSetup) -> Json | Outcome:
    assert spec.ray_script is not None
    check_script(spec.ray_script)
    if not run.journal.state.has_work:
        check_warm_start(spec, ACCESS)
    with ExitStack() as stack:
        # Each attempt has the same path, as programs put absolute paths into their configs.
        folder = ScriptFolder(default_path(run.journal.state.run_id, ""), setup.attempt, uuid.uuid4().hex)
        stack.callback(folder.close, keep=False)
        _fill(folder.path, spec, stack)
        shipped = versions_in(folder.path, spec.exclude)
        result = _result_of(_run_process(folder, setup), setup)
        if not run.journal.read().stages:
            say("The program has called no fit() of a Ray trainer or Tuner, so a retry starts it over.")
        if not spec.keeps_program_folder:
            return result
        path = artifacts_path(setup.attempt)
        written = written_since(shipped, folder.path, spec.exclude)
        upload_with_checksums(run.store, path, files_named(folder.path, written))
    return result if isinstance(result, Outcome) else {**result, "artifacts": path}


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
    while process.poll() is None and not os.path.exists(setup.cancel_file):
        time.sleep(0.05)
    process.terminate()
    with ignoring(subprocess.TimeoutExpired):
        process.wait(END_WAIT)
    with ignoring(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.wait()


def _result_of(exit_code: int, setup: ProgramSetup) -> Json | Outcome:
    if os.path.exists(setup.cancel_file):
        return Outcome("stopped", "the program was told to stop")
    if exit_code < 0:
        return Outcome("crashed", KILLED + signal.Signals(-exit_code).name)
    result: Json | Outcome = {"checkpoint": None, "best_checkpoint": None, "metrics": {}}
    if setup.report_file.exists():
        result = ExitReport.read(setup.report_file).result
    if exit_code and not isinstance(result, Outcome):
        return Outcome("user_error", f"the program exited with code {exit_code}")
    return result
