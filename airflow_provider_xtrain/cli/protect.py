"""Keep a checkpoint, such as a promoted model, until --undo.

Retention, keep_runs and `xtrain prune` then leave it, and its run. For a run's URI, this
takes the latest checkpoint unless an option chooses another.
"""

import argparse

from ..checkpoint.protection import protect, unprotect
from ..run.errors import InputError
from . import choosing, locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    parser.add_argument("--undo", action="store_true", help="let it be deleted again")
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    uri = choosing.find(options).uri
    if not options.undo:
        protect(uri, locations.ACCESS)
    elif not unprotect(uri, locations.ACCESS):
        raise InputError(f"{uri} is not protected. `xtrain show` marks those that are.")
    status = "no longer protected" if options.undo else "protected"
    output.answer(options.json, {"checkpoint": uri, "protected": not options.undo}, f"{uri} is {status}.")
    return 0
