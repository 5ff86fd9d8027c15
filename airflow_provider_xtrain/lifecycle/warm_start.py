"""Settles an attempt's `resume_from_checkpoint`: which checkpoint it is, whether it is used, and that it stays."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.protection import protect
from ..checkpoint.ref import CheckpointRef
from ..run.arguments.spec import Spec
from ..run.decisions.decide import Try
from ..run.errors import InputError, XTrainError
from ..run.journal.entries import NO_TRIAL, Pin
from ..run.journal.folder import Run
from ..run.journal.journal import entry_key
from ..run.journal.state import State
from ..run.logs import ignoring
from ..run.values import Json
from .catalog import Found, StoredRun, find_under, latest_date_first, model_of
from .items import find_of_item

log = logging.getLogger(__name__)


class WarmStart:
    """One attempt's warm start. Make it before the claim, and call `after_claim` before the job is submitted."""

    def __init__(self, run: Run, this: Try, log_line: Callable[[str], None]) -> None:
        self._run = run
        self._log_line = log_line
        self._spec = this.spec
        if this.spec.from_previous and not _resumes_its_own(run.journal.state):
            self._spec = replace(this.spec, resume_from_checkpoint=self._choose(this))

    def spec_to_record(self, state: State) -> Spec:
        """Once the run has a checkpoint of its own, the argument is not used, so the earlier one stays on record."""
        if not _resumes_its_own(state):
            return self._spec
        used = state.spec
        assert used is not None
        return replace(self._spec, resume_from_checkpoint=used.resume_from_checkpoint, from_previous=used.from_previous)

    def after_claim(self) -> None:
        state = self._run.journal.state
        source = self._spec.resume_from_checkpoint
        if source and _resumes_its_own(state):
            self._explain_that_it_is_not_used(state, source)
        elif source:
            try:
                protect(source, replace(self._run.access, outage_timeout=10), by=self._run.uri)
            except XTrainError as error:
                self._log_line(f"WARNING: keep resume_from_checkpoint until this run has a checkpoint. {error}")

    def _choose(self, this: Try) -> str | None:
        stored = self._run.journal.state.spec
        if stored and stored.from_previous:
            if not stored.resume_from_checkpoint:
                return None
            with ignoring(InputError):  # it has been deleted, so another is chosen
                return CheckpointRef.find(stored.resume_from_checkpoint, self._run.access).uri
        found = self._find(this)
        for earlier in latest_date_first(self._earlier_runs(found, this)):
            assert earlier.finished is not None
            model = model_of(earlier.finished)
            if model and model not in earlier.finished.journal.state.abandoned:
                self._check_unreadable(found, this, earlier.finished)
                self._log_line(f"The best checkpoint of the previous run is {earlier.finished.uri_of(model.path)}")
                return earlier.finished.uri_of(model.path)
        self._check_unreadable(found, this, None)
        if this.mapped:
            self._log_line(
                "No earlier run of these mapped values has finished with a checkpoint, so this one starts fresh. If "
                "an item's values change between DAG runs, name the item with map_index_template."
            )
        else:
            self._log_line("No earlier run has finished with a checkpoint, so this one starts fresh.")
        return None

    def _find(self, this: Try) -> Found:
        if this.task_path:
            return find_of_item(self._run, this)
        return find_under(self._run.task_uri, self._run.access)

    def _earlier_runs(self, found: Found, this: Try) -> list[StoredRun]:
        """The runs of DAG runs with earlier dates, or outside Airflow the earlier generations of the same name."""
        if not this.task_path:
            return found.runs()
        own_dag_run = self._run.task_uri.removesuffix(this.task_path)
        others = [run for run in found.runs() if not run.uri.startswith(own_dag_run)]
        return [run for run in others if _may_be_earlier(run.date, this)]

    def _check_unreadable(self, found: Found, this: Try, chosen: Run | None) -> None:
        """Refuse to pass over an unreadable run whose first claim shows that it comes after the chosen one."""
        for uri, error in found.unreadable.items():
            try:
                claim = self._run.access.open(uri).read_json(entry_key(1))
            except InputError as claim_error:
                log.debug("Nor can the first claim of %s be read: %s", uri, claim_error)
                claim = {}
            if _comes_between(claim, chosen, this):
                raise InputError(f"The previous run, {uri}, cannot be read. Repair or delete it. {error}")
            self._log_line(f"WARNING: another run of this task cannot be read. {error}")

    def _explain_that_it_is_not_used(self, state: State, source: str) -> None:
        line = f"resume_from_checkpoint={source!r} is not loaded, as this run resumes from its own checkpoint."
        if state.spec and source == state.spec.resume_from_checkpoint:
            self._log_line(line)
            return
        way = "To start from it, set on_change='restart' or trigger a new run."
        own = next((kept for kept in state.kept(NO_TRIAL) if self._run.uri_of(kept.path) == source), None)
        if own:
            self._run.journal.append(
                lambda now: Pin(own.path) if own in now.kept() and own.path not in now.pins else None
            )
            command = f"xtrain rewind {shlex.quote(self._run.uri)} --step {own.step}"
            way = f"To go back to it, stop the task, run `{command}`, and clear the task. It is pinned for that."
        self._log_line(f"WARNING: {line} {way}")


def _may_be_earlier(date: float | None, this: Try) -> bool:
    return date is None or this.run_date is None or date < this.run_date


def _comes_between(claim: Json, chosen: Run | None, this: Try) -> bool:
    """Whether a stored claim began a run of this try's item, after the chosen run and before this one."""
    if "time" not in claim or claim.get("mapped", {}) != this.mapped:
        return False
    date = claim.get("run_date")
    if not _may_be_earlier(date, this):
        return False
    if chosen is None:
        return True
    first = chosen.journal.state.attempts[0]
    if date is not None and first.run_date is not None:
        return bool(date > first.run_date)
    return bool(claim["time"] > first.started)


def _resumes_its_own(state: State) -> bool:
    """Whether the run has a checkpoint of its own to resume from. A sweep never has: each new trial starts warm."""
    if state.stages:
        return state.has_work
    return bool(state.kept(NO_TRIAL))
