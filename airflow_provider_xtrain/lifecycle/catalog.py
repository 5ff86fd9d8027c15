"""Finds the runs in a storage."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..run.errors import InputError
from ..run.journal.entries import Checkpoint
from ..run.journal.folder import Run
from ..run.journal.journal import DELETION_MARKER, entry_key
from ..run.store import Access
from ..run.values import Json

log = logging.getLogger(__name__)

_DEEPEST = 5
"""The most levels of folders above a journal: DAG, DAG run, task, map index and generation."""

_ON_A_SCHEDULE = re.compile(r"/(scheduled|backfill)__\d{4}-")


@dataclass(frozen=True)
class Found:
    generations: list[Run]
    """The generations that were found, with their journals read. Those whose deletion has begun are included."""

    unreadable: dict[str, str]
    """The error of each folder that could not be read, by its URI."""

    def runs(self) -> list["StoredRun"]:
        by_folder = defaultdict(list)
        for run in sorted(self.generations, key=lambda run: -run.generation):
            by_folder[run.task_uri].append(run)
        return [StoredRun(uri, generations) for uri, generations in by_folder.items()]


@dataclass(frozen=True)
class StoredRun:
    """One task instance's run."""

    uri: str
    generations: list[Run]
    """The run's generations, newest first."""

    @property
    def finished(self) -> Run | None:
        """The newest generation that has finished with a model, or else the newest that finished with no checkpoint."""
        models = [(run, model_of(run)) for run in self.generations if _result_of(run) is not None]
        usable = [run for run, model in models if model and not model.not_finite]
        without_checkpoint = [run for run, model in models if model is None]
        return next(iter(usable or without_checkpoint), None)

    @property
    def finished_at(self) -> float:
        finished = self.finished
        if finished is None:
            return 0.0
        if finished.journal.state.result is None:
            return float(finished.journal.state.withdrawn["time"])
        return _last_change(finished)

    @property
    def date(self) -> float | None:
        """The `run_date` of the generation that has finished. None if that is unknown."""
        if self.finished is None:
            return None
        state = self.finished.journal.state
        if state.attempts[-1].run_date is not None:
            return state.attempts[-1].run_date
        # Early claims lack it. On a schedule, `run_after` is the logical date, or the end of the interval from it.
        if state.delivered and state.delivered.dag_run and _ON_A_SCHEDULE.search(self.uri):
            return datetime.fromisoformat(state.delivered.dag_run).timestamp() - 0.001
        return None

    @property
    def depth_in_dag_run(self) -> int:
        """How many folders lead from its DAG run to it: 1 for a task, 2 for a mapped one, and 0 outside Airflow."""
        states = [generation.journal.state for generation in self.generations]
        paths = [attempt.task_path for state in states for attempt in state.attempts if attempt.task_path]
        if paths:
            return len(paths[0].split("/"))
        if not any(state.delivered for state in states):
            return 0
        folder_name = self.uri.rpartition("/")[2]  # claims of format 1 have no task_path
        return 2 if folder_name.isdigit() else 1

    @property
    def changed_at(self) -> float:
        return max(map(_last_change, self.generations))


def find_under(prefix: str, access: Access) -> Found:
    access.open(prefix).names()  # a wrong storage is the caller's error, not an unreadable run
    return find_in_folders([prefix], _DEEPEST, access)


def newest_finished_first(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """One task's finished runs, without links to them. Those with no checkpoint count only if none has one."""
    finished = {run.finished.journal.state.run_id: run for run in runs if run.finished}.values()
    with_model = [run for run in finished if run.finished and model_of(run.finished)]
    return sorted(with_model or finished, key=lambda run: -run.finished_at)


def latest_date_first(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """The runs of `newest_finished_first`, by their dates. Those without one come last."""
    return sorted(newest_finished_first(runs), key=lambda run: math.inf if run.date is None else -run.date)


def model_of(run: Run) -> Checkpoint | None:
    """The best checkpoint of the generation's result."""
    result = _result_of(run) or {}
    return run.journal.state.checkpoint_at(result.get("best_checkpoint"))


def _result_of(run: Run) -> Json | None:
    """A run that was reopened keeps the model that it had finished with."""
    state = run.journal.state
    if state.result is not None:
        return state.result
    return state.withdrawn or None


def find_in_folders(level: list[str], depth: int, access: Access) -> Found:
    """Find generations level by level, as a listing of every file would cover all checkpoints and logs."""
    found = Found([], {})
    with ThreadPoolExecutor(16) as pool:
        for _ in range(depth + 1):
            answers = dict(zip(level, pool.map(partial(_look, access), level), strict=True))
            level = []
            for uri, answer in answers.items():
                if isinstance(answer, Run):
                    found.generations.append(answer)
                elif isinstance(answer, str):
                    found.unreadable[uri] = answer
                else:
                    level += answer
    return found


def _look(access: Access, uri: str) -> Run | list[str] | str:
    """The generation at a URI, or else what lies in it, or else the error."""
    try:
        run = Run(uri, access)
        if re.search(r"/gen-\d+$", uri) and any(run.store.read(key) for key in (entry_key(1), DELETION_MARKER)):
            state = run.journal.read()
            return run if state.attempts or state.deleted else []
        return [f"{uri}/{name}" for name in run.store.names() if not name.startswith(".")]
    except InputError as error:
        if isinstance(error.__cause__, NotADirectoryError):
            log.debug("%s is a file, so it holds no run.", uri)
            return []
        return str(error)


def _last_change(run: Run) -> float:
    """When it last trained or was reopened. 0 once its deletion has begun."""
    state = run.journal.state
    if state.deleted:
        return 0.0
    last = state.attempts[-1]
    changed = last.ended or last.started
    if state.reopenings:
        changed = max(changed, state.reopenings[-1]["time"])
    return changed
