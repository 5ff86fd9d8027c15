"""List the runs in a storage, or in any folder of it such as one DAG's, newest first."""

import argparse

from ..lifecycle.summary import summaries_under
from ..run.values import Json, describe
from . import locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("storage", metavar="STORAGE", nargs="?", help=locations.STORAGE_HELP)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    storage = locations.choose_storage(options.storage, embedded=True)
    with output.working("Looking for runs"):
        runs = summaries_under(storage, locations.ACCESS)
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


def _row(about: Json) -> tuple[object, ...]:
    started = output.moment(about.get("started"))
    metrics = describe(about.get("metrics", {}), most=3)
    return about["status"], started, about.get("attempt_count"), about.get("step"), metrics, about["run_uri"]
