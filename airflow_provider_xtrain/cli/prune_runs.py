"""`xtrain prune PREFIX --older-than AGE`, which deletes whole runs."""

import argparse
import re

from ..lifecycle.catalog import find_under
from ..lifecycle.deletion import delete_run, older_than, reason_to_keep
from ..run.errors import InputError
from ..run.store import Access
from . import locations, output

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def prune_runs(options: argparse.Namespace) -> int:
    seconds, prefix = _age(options.older_than), locations.locate(options.uri, "PREFIX")
    if options.keep:
        raise InputError("--keep counts one run's checkpoints, and --older-than deletes whole runs. Give one of them.")
    if re.search(r"/gen-\d+$", prefix):
        raise InputError("--older-than takes a folder that holds runs, such as a DAG's, and not one generation.")
    found = find_under(prefix, Access(outage_timeout=locations.OUTAGE_TIMEOUT))
    with output.progress() as bar:
        old = bar.track(older_than(found.runs(), seconds), description="Deleting" if options.yes else "Looking")
        reasons = {one.uri: delete_run(one) if options.yes else reason_to_keep(one) for one in old}
    deleted = [uri for uri, reason in reasons.items() if not reason]
    left = [{"uri": uri, "reason": reason} for uri, reason in (reasons | found.unreadable).items() if reason]
    if options.json:
        output.print_json({"dry_run": not options.yes, "runs": deleted, "left": left})
        return 0
    for one in left:
        output.say(f"Leaving {one['uri']}: {one['reason']}")
    for uri in deleted:
        output.say(uri)
    hint = " Nothing was changed: add --yes to delete them." if deleted and not options.yes else ""
    output.say(f"Runs {'deleted' if options.yes else 'to delete'}: {len(deleted)} of {len(found.runs())}.{hint}")
    return 0


def _age(text: str) -> float:
    if not (found := re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_SECONDS)})\s*", text.lower())):
        raise InputError(f"--older-than takes a number and one of {', '.join(_SECONDS)}, as in 30d, not {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]
