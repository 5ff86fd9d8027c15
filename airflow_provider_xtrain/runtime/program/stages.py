"""Runs each `fit()` of a Ray program as a stage: it trains, resumes, or returns what it has stored."""

import pickle
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from ...checkpoint.artifacts import artifacts_path, copy_folder
from ...checkpoint.ref import CheckpointRef
from ...checkpoint.writer import files_in
from ...run.decisions.decide_stage import decide_stage
from ...run.errors import ChangeRefusedError, suggest
from ...run.failures.outcome import Outcome
from ...run.history.rows import read_lines
from ...run.journal.entries import StageEntered
from ...run.journal.folder import Run, attempt_path
from ...run.journal.state import State
from ...run.logs import ignoring
from ...run.values import Json, flatten
from ..common.controller_files import write_value
from ..common.process import ACCESS, say
from ..coordinator.client import CoordinatorClient
from ..coordinator.coordinator import Coordinator
from ..worker.context import AttemptContext
from .folder import Versions, upload_with_checksums, versions_in, written_since
from .process import ProgramSetup

_VALUE_FILE = "value.pkl"
_FILES = "files"
_RESULTS = "ray_results"


class ProgramStopped(BaseException):
    """The attempt is over. This is no `Exception`, so that a program does not catch it and go on."""


@dataclass(frozen=True)
class StageEnd:
    result: Json | Outcome
    value: Any = None
    """What `fit()` needs besides the journal in order to return. A finished stage stores it as a pickle."""

    error: BaseException | None = None
    """What `fit()` raises."""


class Stages:
    def __init__(self, run: Run, setup: ProgramSetup) -> None:
        assert run.journal.state.spec is not None
        self.run = run
        self.setup = setup
        self.task_spec = run.journal.state.spec
        self.count = 0
        """How many stages this run of the program has come to."""
        self.one_at_a_time = threading.RLock()
        """A caller holds this from choosing a stage's number until the stage has ended."""
        self._folder = Path.cwd()
        self._failures: dict[int, Outcome] = {}
        """By stage: the failures that fail the task, whatever the program does next."""
        self._raised: BaseException | None = None
        self._at_first_stage: Versions | None = None

    @property
    def state(self) -> State:
        return self.run.journal.read()

    def results_folder(self, number: int) -> Path:
        """The `path` of a stage's result. What the program writes there is among its artifacts."""
        return self._folder / _RESULTS / f"stage-{number}"

    def run_stage(
        self, wanted: StageEntered, train: Callable[[AttemptContext], StageEnd], even_if_finished: bool = False
    ) -> StageEnd:
        """Train the stage, or load its stored result. Raises the error that `fit()` would raise on plain Ray."""
        self.count = max(self.count, wanted.number)
        if self._has_written_since_the_first_stage():  # the same code may now read another result from a file
            wanted = replace(wanted, code="")
        decision = decide_stage(self.state, wanted)
        say(decision.reason)
        if decision.action == "refuse":
            error = ChangeRefusedError(decision.reason)
            end = StageEnd(Outcome.of(error), error=error)
        elif decision.action == "return" and not even_if_finished:
            end = self._stored_end(wanted.number)
        else:
            self._report(Outcome("user_error", f"the program exited while stage {wanted.number} was training"))
            if not ray.is_initialized():
                ray.init()
            with self._surviving_sigterm():
                end = self._train(replace(wanted, reset=decision.action == "start_over"), train)
        self._conclude(wanted, end, is_refused=decision.action == "refuse")
        if end.error:
            self._raised = end.error
            raise end.error
        return end

    def program_raised(self, error: BaseException) -> None:
        if error is not self._raised:
            self._report(Outcome.of(error))

    def _has_written_since_the_first_stage(self) -> bool:
        """The stages' own result folders do not count."""
        exclude = [*self.task_spec.exclude, _RESULTS]
        if self._at_first_stage is None:
            self._at_first_stage = versions_in(self._folder, exclude)
            return False
        return bool(written_since(self._at_first_stage, self._folder, exclude))

    def _train(self, entry: StageEntered, train: Callable[[AttemptContext], StageEnd]) -> StageEnd:
        coordinator = CoordinatorClient.find(self.setup.coordinator_name)
        coordinator.call(Coordinator.enter_stage, entry)
        say(f"Its checkpoints go to {self.run.uri}, in place of the program's {entry.location}.")
        self.run.journal.read()
        before = versions_in(self._folder, self.task_spec.exclude)
        stored_result = None
        try:
            end = train(AttemptContext.of(self.run, self.setup.attempt, coordinator))
            if not isinstance(end.result, Outcome):
                written = written_since(before, self._folder, self.task_spec.exclude)
                path = self._store(entry.number, end.value, written)
                stored_result = {**end.result, "stored": path, "attempt": self.setup.attempt}
        finally:
            coordinator.call(Coordinator.leave_stage, stored_result)
        if isinstance(end.result, Outcome) and end.result.cause == "stopped":
            return replace(end, error=ProgramStopped())
        return end

    def _store(self, number: int, value: Any, written: list[str]) -> str:
        """Store what a later run of the program needs in place of the training. Returns its path in the run."""
        path = attempt_path(self.setup.attempt, f"stages/{number}/{uuid.uuid4().hex[:8]}")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, _VALUE_FILE).write_bytes(cloudpickle.dumps(value))
            for name in written:  # copies, as the program's threads may still write or delete the files
                copy = Path(scratch, _FILES, name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with ignoring(FileNotFoundError):
                    shutil.copyfile(self._folder / name, copy)
            upload_with_checksums(self.run.store, path, files_in(scratch))
        return path

    def _stored_end(self, number: int) -> StageEnd:
        """Load a finished stage's result, and put back the files that callbacks or workers wrote during the stage."""
        result = dict(self.state.stages[number - 1].result or {})
        path = result.pop("stored")
        attempt = result.pop("attempt")
        with tempfile.TemporaryDirectory() as scratch:
            CheckpointRef.find(self.run.uri_of(path), ACCESS).download(ACCESS, Path(scratch))
            value = pickle.loads(Path(scratch, _VALUE_FILE).read_bytes())
            if Path(scratch, _FILES).exists():
                shutil.copytree(Path(scratch, _FILES), self._folder, dirs_exist_ok=True)
        if attempt != self.setup.attempt:
            workers_files = artifacts_path(attempt, stage=number)
            copy_folder(self.run.store, workers_files, artifacts_path(self.setup.attempt, stage=number))
        return StageEnd(result, value)

    def _conclude(self, stage: StageEntered, end: StageEnd, is_refused: bool) -> None:
        """A trainer's failure that the program catches counts only if no later stage finishes."""
        self._failures.pop(stage.number, None)
        result = end.result
        if isinstance(result, Outcome):
            if is_refused or "sweep" in stage.overrides:
                self._failures[stage.number] = result
        else:
            result = self._missing_metric(stage.number, result) or {**result, "stage": stage.number}
        self._report(next(iter(self._failures.values()), result))

    def _missing_metric(self, number: int, result: Json) -> Outcome | None:
        """The last stage must report the task's `metric`, which chooses the task's best checkpoint."""
        metric = self.task_spec.metric
        if metric is None or metric in flatten(result["metrics"]):
            return None
        reported = {name for line in read_lines(self.run, number) for name in flatten(line.get("metrics", {}))}
        if metric in reported:
            return None
        message = f"The program's last stage never reported the metric {metric!r}. {suggest(metric, reported)}"
        return Outcome("bad_input", message, permanent=True)

    def _report(self, result: Json | Outcome) -> None:
        write_value(self.setup.files.program_report, result)

    @contextmanager
    def _surviving_sigterm(self) -> Iterator[None]:
        """Ray stops a job with SIGTERM to all its processes. The workers must first commit their last checkpoint."""

        def end_if_cancelled(*_: Any) -> None:
            if self.setup.files.cancel.exists():
                raise ProgramStopped

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, end_if_cancelled)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)
