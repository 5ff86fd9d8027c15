"""`xtrain prune PREFIX --older-than AGE`, which deletes whole runs."""

import argparse
import re

from ..lifecycle.catalog import find_under
from ..lifecycle.deletion import delete_run, older_than, reason_to_keep
from ..run.arguments.location import locate
from ..run.errors import InputError
from . import locations, output

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def prune_runs(options: argparse.Namespace) -> int:
    seconds = _age(options.older_than)
    prefix = locate(options.uri, "PREFIX")
    if options.keep:
        raise InputError("--keep counts one run's checkpoints, and --older-than deletes whole runs. Give one of them.")
    if re.search(r"/gen-\d+$", prefix):
        raise InputError("--older-than takes a folder that holds runs, such as a DAG's, and not one generation.")
    found = find_under(prefix, locations.ACCESS)
    description = "Deleting" if options.yes else "Looking"
    reasons = {}
    gone: set[str] = set()
    with output.progress() as bar:
        for old in bar.track(older_than(found.runs(), seconds), description=description):
            if options.yes:
                reasons[old.uri] = delete_run(old)
            else:
                reasons[old.uri] = reason_to_keep(old, gone=gone)
            if not reasons[old.uri]:
                gone.update(generation.uri for generation in old.generations)
    deleted = [uri for uri, reason in reasons.items() if not reason]
    left = [{"uri": uri, "reason": reason} for uri, reason in (reasons | found.unreadable).items() if reason]
    hint = " Nothing was changed: add --yes to delete them." if deleted and not options.yes else ""
    what = "Runs deleted" if options.yes else "Runs to delete"
    leaving = [f"Leaving {kept['uri']}: {kept['reason']}" for kept in left]
    total = f"{what}: {len(deleted)} of {len(found.runs())}.{hint}"
    output.answer(options.json, {"dry_run": not options.yes, "runs": deleted, "left": left}, *leaving, *deleted, total)
    return 0


def _age(text: str) -> float:
    found = re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_SECONDS)})\s*", text.lower())
    if not found:
        raise InputError(f"--older-than takes a number and one of {', '.join(_SECONDS)}, as in 30d, not {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]
