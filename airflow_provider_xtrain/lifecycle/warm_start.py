"""Settles an attempt's `resume_from_checkpoint`: which checkpoint it is, whether it is used, and that it stays."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..checkpoint.protection import protect
from ..checkpoint.ref import CheckpointRef
from ..run.decide import Try
from ..run.entries import NO_TRIAL, Pin
from ..run.errors import InputError, XTrainError
from ..run.folder import Run
from ..run.spec import Spec
from ..run.state import State
from .catalog import StoredRun, find_of_task, find_under, model_of, newest_finished_first


class WarmStart:
    """Make it before the claim, which stores `spec_to_record`. Call `after_claim` before the job is submitted."""

    def __init__(self, run: Run, this: Try, log_line: Callable[[str], None]) -> None:
        self._run, self._log_line, self._spec = run, log_line, this.spec
        if this.spec.from_previous and not _resumes_its_own(run.journal.state):
            self._spec = replace(this.spec, resume_from_checkpoint=self._choose(this.task_path))

    def spec_to_record(self, state: State) -> Spec:
        """Once the run has a checkpoint of its own, the argument is not used, so the earlier one stays on record."""
        if not _resumes_its_own(state):
            return self._spec
        used = state.claimed_spec
        return replace(self._spec, resume_from_checkpoint=used.resume_from_checkpoint, from_previous=used.from_previous)

    def after_claim(self) -> None:
        state, source = self._run.journal.state, self._spec.resume_from_checkpoint
        if source and _resumes_its_own(state):
            self._explain_that_it_is_not_used(state, source)
        elif source:
            try:
                protect(source, replace(self._run.access, outage_timeout=10), by=self._run.uri)
            except XTrainError as error:
                self._log_line(f"WARNING: keep resume_from_checkpoint until this run has a checkpoint. {error}")

    def _choose(self, task_path: str) -> str | None:
        if (stored := self._run.journal.state.spec) and stored.from_previous:
            with suppress(InputError):  # it has been deleted, so another is chosen
                return (uri := stored.resume_from_checkpoint) and CheckpointRef.find(uri, self._run.access).uri
        for earlier in newest_finished_first(self._earlier_runs(task_path)):
            assert earlier.finished is not None
            if (model := model_of(earlier.finished)) and model not in earlier.finished.journal.state.abandoned:
                self._log_line(f"The best checkpoint of the previous run is {earlier.finished.uri_of(model.path)}")
                return earlier.finished.uri_of(model.path)
        self._log_line("No earlier run has finished with a checkpoint, so this one starts fresh.")
        return None

    def _earlier_runs(self, task_path: str) -> list[StoredRun]:
        """In Airflow, those of other DAG runs. Outside, the earlier generations of the same name."""
        own = self._run.uri.rpartition("/")[0]
        found = find_of_task(self._run, task_path) if task_path else find_under(own, self._run.access)
        for error in found.unreadable.values():
            self._log_line(f"WARNING: a run that may be the previous one cannot be read. {error}")
        return [one for one in found.runs() if one.uri != own or not task_path]

    def _explain_that_it_is_not_used(self, state: State, source: str) -> None:
        line = f"resume_from_checkpoint={source!r} is not loaded, as this run resumes from its own checkpoint."
        if source == state.claimed_spec.resume_from_checkpoint:
            return self._log_line(line)
        way = "To start from it, set on_change='restart' or trigger a new run."
        if own := next((one for one in state.kept(NO_TRIAL) if self._run.uri_of(one.path) == source), None):
            self._run.journal.append(
                lambda now: Pin(own.path) if own in now.kept() and own.path not in now.pins else None
            )
            command = f"xtrain rewind {shlex.quote(self._run.uri)} --step {own.step}"
            way = f"To go back to it, stop the task, run `{command}`, and clear the task. It is pinned for that."
        return self._log_line(f"WARNING: {line} {way}")


def _resumes_its_own(state: State) -> bool:
    """In a sweep, each new trial still starts warm."""
    return bool(state.kept(NO_TRIAL))
