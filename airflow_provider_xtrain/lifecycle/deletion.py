"""Deletes whole runs: which may go, and how, so that a crash or another writer loses nothing that must stay."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ..checkpoint.protection import protectors
from ..run.entries import Deleted
from ..run.errors import RunDeletedError
from ..run.folder import Run
from ..run.journal import DELETION_MARKER
from ..run.snapshot import SNAPSHOT
from .catalog import StoredRun, newest_finished_first

RETRY_WITHIN = 24 * 3600.0
"""For this long, `keep_runs` takes it that another try may follow one that did not end its task."""


def beyond_count(runs: Sequence[StoredRun], keep: int) -> list[StoredRun]:
    """Of one task's runs, those that are older than its newest `keep` finished ones."""
    kept = newest_finished_first(runs)[:keep]
    cutoff = kept[-1].finished_at if len(kept) == keep else 1.0  # an interrupted deletion has the time 0
    return [one for one in _changed_before(runs, cutoff) if not _may_be_tried_again(one)]


def older_than(runs: Sequence[StoredRun], seconds: float) -> list[StoredRun]:
    """Without each task's newest finished run."""
    by_task = defaultdict(list)
    for one in runs:
        by_task[_task_of(one)].append(one)
    # By id, as a link makes a run appear under two URIs.
    newest = {
        run_id for some in by_task.values() for one in newest_finished_first(some)[:1] for run_id in _run_ids(one)
    }
    return [one for one in _changed_before(runs, time.time() - seconds) if newest.isdisjoint(_run_ids(one))]


def reason_to_keep(run: StoredRun, release: bool = False) -> str | None:
    """`release` undoes the protections of warm starts that are over."""
    for one in run.generations:
        if (state := one.journal.state).deleted:
            continue
        if state.attempts and state.is_live(len(state.attempts)):
            return "it is live"
        if state.pins:
            return "a checkpoint is pinned"
        if protectors(one, release):
            return "a checkpoint is protected"
    return None


def delete_run(run: StoredRun) -> str | None:
    """Returns why it stays, if it does. One that has trained or was reopened since it was found stays too."""
    seen = {one.uri: _activity(one) for one in run.generations}
    levels = _depth_in_dag_run(run) + 1  # with its DAG run's folder
    with suppress(RunDeletedError):  # another process is deleting it
        if reason := reason_to_keep(run, release=True):
            return reason
        for one in run.generations:
            if not _close(one, seen[one.uri]):
                return "it is in use again"
            _delete_files(one)
        run.generations[0].access.open(run.uri).remove_empty_folders(levels)
    return None


def _activity(run: Run) -> tuple[object, ...]:
    state = run.journal.state
    return len(state.attempts), len(state.reopenings), state.result is None, state.closed


def _close(run: Run, seen: tuple[object, ...]) -> bool:
    """After this entry, nothing can pin, protect or resume the generation."""
    run.journal.append(
        lambda now: None if now.deleted or now.pins or now.protected or _activity(run) != seen else Deleted()
    )
    return run.journal.state.deleted


def _delete_files(run: Run) -> None:
    """At each step, either the journal or the marker says that the run is deleted."""
    run.store.delete("attempts")
    run.store.write(DELETION_MARKER, b"deleted")
    run.store.delete("journal")
    run.store.delete_file(SNAPSHOT)
    run.store.delete("")


def _changed_before(runs: Sequence[StoredRun], cutoff: float) -> list[StoredRun]:
    """Newest first, so that a run goes before the one whose checkpoint it protects."""
    once = {one.generations[0].journal.state.run_id or one.uri: one for one in reversed(runs)}  # without links to them
    return sorted((one for one in once.values() if one.changed_at < cutoff), key=lambda one: -one.changed_at)


def _may_be_tried_again(run: StoredRun) -> bool:
    state = run.generations[0].journal.state
    return not (state.delivered or state.gave_up) and time.time() - run.changed_at < RETRY_WITHIN


def _task_of(run: StoredRun) -> tuple[str, ...]:
    """In Airflow, its folder without the DAG run's id. For `xtrain run`, its storage and what it runs."""
    names = run.uri.split("/")
    if depth := _depth_in_dag_run(run):
        return *names[: -depth - 1], *names[-depth:]
    return *names[:-1], *(spec.program for one in run.generations[:1] if (spec := one.journal.state.spec))


def _depth_in_dag_run(run: StoredRun) -> int:
    """1 for a task, 2 for a mapped one, and 0 outside Airflow."""
    states = [one.journal.state for one in run.generations]
    if paths := [attempt.task_path for state in states for attempt in state.attempts if attempt.task_path]:
        return len(paths[0].split("/"))
    if any(state.delivered for state in states):  # claims of format 1 have no task_path
        return 2 if run.uri.rpartition("/")[2].isdigit() else 1
    return 0


def _run_ids(run: StoredRun) -> set[str]:
    return {one.journal.state.run_id for one in run.generations}
