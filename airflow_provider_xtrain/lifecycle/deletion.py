"""Deletes whole runs: which may go, and how, so that a crash or another writer loses nothing that must stay."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..checkpoint.protection import protectors
from ..run.arguments.location import PROJECT_FILE
from ..run.errors import RunDeletedError
from ..run.journal.entries import Deleted
from ..run.journal.folder import Run, new_deletion_notice
from ..run.journal.journal import DELETION_MARKER, entry_key
from ..run.journal.snapshot import SNAPSHOT
from ..run.journal.state import State
from ..run.values import digest
from .catalog import StoredRun, latest_date_first, newest_finished_first
from .items import items_of

log = logging.getLogger(__name__)

RETRY_WITHIN = 24 * 3600.0
"""Seconds for which `keep_runs` expects that another try may follow one that did not end its task."""


def beyond_count(runs: Sequence[StoredRun], keep: int) -> list[StoredRun]:
    """Returns a task's runs that are older than its newest `keep` finished ones, and that nothing will resume."""
    kept = newest_finished_first(runs)[:keep]
    cutoff = kept[-1].finished_at if len(kept) == keep else 1.0  # an interrupted deletion has the time 0
    latest = _run_ids(latest_date_first(runs)[:keep])  # a backfill finishes last, and must not push these out
    old = [run for run in _changed_before(runs, cutoff) if latest.isdisjoint(_run_ids([run]))]
    return [run for run in old if not _has_work_to_resume(run) and not _may_be_tried_again(run)]


def older_than(runs: Sequence[StoredRun], seconds: float) -> list[StoredRun]:
    """Returns the runs that have not changed for so long, except each task's newest finished one."""
    by_task = defaultdict(list)
    items = items_of(runs)
    for run in runs:
        by_task[_task_of(run), items[run.uri]].append(run)
    newest: set[str] = set()
    for of_task in by_task.values():
        newest |= _run_ids(newest_finished_first(of_task)[:1] + latest_date_first(of_task)[:1])
    return [run for run in _changed_before(runs, time.time() - seconds) if newest.isdisjoint(_run_ids([run]))]


def reason_to_keep(run: StoredRun, release: bool = False, gone: Collection[str] = ()) -> str | None:
    """Why the run may not be deleted, if it may not. `release` undoes the protections of warm starts that are over.

    `gone` has the URIs of the generations that a dry run counts as deleted, and so as protecting nothing.
    """
    for generation in run.generations:
        state = generation.journal.state
        if state.deleted:
            continue
        if state.attempts and state.is_live(len(state.attempts)):
            return "it is live"
        if state.pins:
            return "a checkpoint is pinned"
        for holders in protectors(generation, release).values():
            if any(holder not in gone for holder in holders):
                return "a checkpoint is protected"
    return None


def delete_run(run: StoredRun) -> str | None:
    """Delete a run, or return why it stays. One that has trained or was reopened since it was found stays too."""
    newest = run.generations[0]
    folder = newest.access.open(run.uri)
    levels = run.depth_in_dag_run + 1  # with its DAG run's folder
    # Another deletion may end first. The notice keeps a new run out of the folders that this one goes on to empty.
    notice = new_deletion_notice(newest.generation)
    folder.write(notice, b"deleting")
    try:
        reason = _delete_generations(run)
    except RunDeletedError as error:
        log.debug("Another process is deleting the run: %s", error)
        reason = None
    finally:
        folder.delete_file(notice)
    folder.remove_empty_folders(levels)
    return reason


def _delete_generations(run: StoredRun) -> str | None:
    seen = {generation.uri: _activity(generation) for generation in run.generations}
    remaining = []
    for generation in run.generations:
        first_entry = generation.store.read_json(entry_key(1))
        if generation.store.read(DELETION_MARKER) is not None:
            _delete_files(generation)
        elif first_entry.get("id") == generation.journal.state.run_id:
            remaining.append(generation)
        elif generation.store.read(entry_key(1)) is not None:
            return "a new run has taken its place"
    reason = reason_to_keep(StoredRun(run.uri, remaining), release=True)
    if reason:
        return reason
    for generation in remaining:
        if not _close(generation, seen[generation.uri]):
            return "it is in use again"
        _delete_files(generation)
    return None


def _activity(run: Run) -> tuple[object, ...]:
    state = run.journal.state
    return len(state.attempts), len(state.reopenings), state.result is None, state.closed


def _close(run: Run, seen: tuple[object, ...]) -> bool:
    """Mark a generation as deleted, unless it is in use again. After that, nothing can pin, protect or resume it."""

    def make_entry(now: State) -> Deleted | None:
        if now.deleted or now.pins or now.protected or _activity(run) != seen:
            return None
        return Deleted()

    run.journal.append(make_entry)
    return run.journal.state.deleted


def _delete_files(run: Run) -> None:
    """At each step, either the journal or the marker says that the run is deleted."""
    run.store.delete("attempts")
    run.store.write(DELETION_MARKER, b"deleted")
    run.store.delete("journal")
    run.store.delete_file(SNAPSHOT)
    run.store.delete("")


def _changed_before(runs: Sequence[StoredRun], cutoff: float) -> list[StoredRun]:
    """The runs unchanged since `cutoff`, newest first, so that a run goes before one whose checkpoint it protects."""
    without_links = {run.generations[0].journal.state.run_id or run.uri: run for run in reversed(runs)}
    old = [run for run in without_links.values() if run.changed_at < cutoff]
    return sorted(old, key=lambda run: -run.changed_at)


def _may_be_tried_again(run: StoredRun) -> bool:
    state = run.generations[0].journal.state
    return not (state.delivered or state.gave_up) and time.time() - run.changed_at < RETRY_WITHIN


def _has_work_to_resume(run: StoredRun) -> bool:
    state = run.generations[0].journal.state
    if state.closed or state.result is not None:
        return False
    return state.has_work


def _task_of(run: StoredRun) -> tuple[str, ...]:
    """A key for the run's task: its DAG's folder and its task, or for `xtrain run` its storage, project and program."""
    names = run.uri.split("/")
    depth = run.depth_in_dag_run
    if depth:
        return *names[: -depth - 1], names[-depth]
    newest = run.generations[0]
    project = newest.access.open(run.uri).read_json(PROJECT_FILE)
    spec = newest.journal.state.spec
    program = spec.program if spec else ""
    return *names[:-1], digest(project), program


def _run_ids(runs: Sequence[StoredRun]) -> set[str]:
    """Runs are compared by id, as a link makes a run appear under two URIs."""
    states = (generation.journal.state for run in runs for generation in run.generations)
    return {state.run_id for state in states if not state.deleted}
