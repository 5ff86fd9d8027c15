"""Tells which runs of a mapped task are of one item. An item's map index may differ from one DAG run to the next."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..run.decisions.decide import Try
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.values import digest
from .catalog import Found, StoredRun, find_in_folders


def items_of(runs: Sequence[StoredRun]) -> dict[str, str]:
    """A key for the item that each run trained, by the run's URI. It is empty if the task is not mapped."""
    name_counts = Counter(map(_name_in_dag_run, runs))
    items = {}
    for run in runs:
        attempt = _last_attempt(run)
        if run.depth_in_dag_run < 2:
            items[run.uri] = ""
        elif attempt is None or not attempt.mapped:  # early claims tell only the map index
            items[run.uri] = run.uri.rpartition("/")[2]
        elif attempt.item_name and name_counts[_name_in_dag_run(run)] == 1:
            items[run.uri] = attempt.item_name
        else:
            items[run.uri] = digest(attempt.mapped)
    return items


def _name_in_dag_run(run: StoredRun) -> tuple[str, str]:
    attempt = _last_attempt(run)
    name = attempt.item_name if attempt else ""
    task_folder = run.uri.rpartition("/")[0]
    return task_folder, name


def _last_attempt(run: StoredRun) -> Attempt | None:
    generation = run.finished or run.generations[0]
    return generation.journal.state.attempt


def find_of_item(run: Run, this: Try) -> Found:
    """The runs of this try's task in all of the DAG's runs. If the task is mapped, only those of the same item."""
    dag_uri = run.task_uri.removesuffix(f"/{this.task_path}").rpartition("/")[0]
    dag_runs = [f"{dag_uri}/{name}" for name in run.access.open(dag_uri).names()]
    at_same_index = find_in_folders([f"{dag_run}/{this.task_path}" for dag_run in dag_runs], 1, run.access)
    if not this.mapped:
        return at_same_index
    found = Found([], dict(at_same_index.unreadable))
    unmoved = set()
    for stored in at_same_index.runs():
        attempt = stored.generations[0].journal.state.attempt
        if attempt and attempt.mapped == this.mapped:
            unmoved.add(stored.uri.rpartition("/")[0])
            found.generations.extend(_of_item(stored.generations, this))

    task = this.task_path.partition("/")[0]
    task_folders = [f"{dag_run}/{task}" for dag_run in dag_runs]
    at_any_index = find_in_folders([folder for folder in task_folders if folder not in unmoved], 2, run.access)
    found.unreadable.update(at_any_index.unreadable)
    by_task_folder = defaultdict(list)
    for generation in at_any_index.generations:
        task_folder, index, _ = generation.uri.rsplit("/", 2)
        if index.isdigit() and task_folder in task_folders:
            by_task_folder[task_folder].append(generation)
    for generations in by_task_folder.values():
        found.generations.extend(_of_item(generations, this))
    return found


def _of_item(generations: list[Run], this: Try) -> list[Run]:
    """Choose among the generations of one DAG run. Those whose deletion has begun are kept, so that it can end."""
    deleted = [run for run in generations if run.journal.state.deleted]
    existing = [run for run in generations if not run.journal.state.deleted]
    same_values = [run for run in existing if _attempt(run).mapped == this.mapped]
    return deleted + (same_values or _with_same_name(existing, this) or _without_record(existing, this))


def _with_same_name(generations: list[Run], this: Try) -> list[Run]:
    """A name that several task instances of a DAG run have does not identify an item."""
    if not this.item_name:
        return []
    named = [run for run in generations if _attempt(run).item_name == this.item_name]
    if len({_attempt(run).task_path for run in named}) > 1:
        return []
    return named


def _without_record(generations: list[Run], this: Try) -> list[Run]:
    """Early claims lack `mapped`. They go by their spec, then by their fingerprint, and last by their index."""
    arguments = {name.partition(".")[0] for name in this.mapped}
    in_spec = arguments & vars(this.spec).keys()
    candidates = []
    for run in generations:
        spec = run.journal.state.claimed_spec
        if not _attempt(run).mapped and all(getattr(spec, name) == getattr(this.spec, name) for name in in_spec):
            candidates.append(run)
    if in_spec == arguments:
        return candidates
    same_job = [run for run in candidates if _attempt(run).fingerprint == this.fingerprint]
    return same_job or [run for run in candidates if run.task_uri.endswith(f"/{this.task_path}")]


def _attempt(run: Run) -> Attempt:
    return run.journal.state.attempts[-1]
