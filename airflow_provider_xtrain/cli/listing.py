"""List the runs in a storage, or in any folder of it such as one DAG's, newest first."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..run.errors import InputError
from ..run.folder import Run
from ..run.store import Access
from ..run.values import Json, describe
from . import locations, output
from .summary import in_brief

_DEEPEST = 5
"""DAG, DAG run, task, map index, generation."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("storage", metavar="STORAGE", nargs="?", help=locations.STORAGE_HELP)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    storage = locations.choose_storage(options.storage, embedded=True)
    runs = sorted(_find_runs(storage), key=lambda about: about.get("started", 0), reverse=True)
    if options.json:
        output.print_json(runs)
    elif runs:
        output.table(("Status", "Started", "Attempts", "Step", "Metrics", "Run"), map(_row, runs))
    else:
        output.say(f"There is no run in {storage}.")
    unreadable = [about for about in runs if about["status"] == "unreadable"]
    for about in unreadable:
        output.remark(about["error"])
    return 1 if unreadable else 0


def _find_runs(storage: str) -> list[Json]:
    """Level by level, as a listing of every file would cover all checkpoints and logs."""
    access = Access(outage_timeout=locations.OUTAGE_TIMEOUT)
    access.open(storage).names()  # a wrong storage is the caller's error, not an unreadable run
    runs, level = [], [storage]
    with output.progress() as bar, ThreadPoolExecutor(16) as pool:
        task = bar.add_task("Looking for runs")
        for _ in range(_DEEPEST + 1):
            found = list(bar.track(pool.map(partial(_look, access), level), total=len(level), task_id=task))
            runs += [one for one in found if isinstance(one, dict)]
            level = [uri for one in found if isinstance(one, list) for uri in one]
    return runs


def _look(access: Access, uri: str) -> Json | list[str]:
    """The run at a URI, or else what lies in it."""
    try:
        if re.search(r"/gen-\d+$", uri) and (found := Run(uri, access)).exists():
            return in_brief(found)
        return [f"{uri}/{name}" for name in access.open(uri).names() if not name.startswith(".")]
    except InputError as error:
        if isinstance(error.__cause__, NotADirectoryError):
            return []
        return {"run_uri": uri, "status": "unreadable", "error": str(error)}


def _row(about: Json) -> tuple[object, ...]:
    started, metrics = output.moment(about.get("started")), describe(about.get("metrics", {}), most=3)
    return about["status"], started, about.get("attempt_count"), about.get("step"), metrics, about["run_uri"]
