"""Print what a run's jobs printed, attempt after attempt. The logs are in storage, so they outlive the cluster."""

import argparse
import codecs
import json
import time

from ..run.errors import InputError
from ..run.history.chunks import Chunks
from ..run.journal.folder import Run
from ..run.leases.status import read_status
from . import locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    parser.add_argument("--attempt", type=int, metavar="N", help="only this attempt")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until no attempt is running")
    output.add_json(parser, "print one JSON object a line, with its attempt and line")


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    count = len(found.journal.read().attempts)
    if options.attempt is not None and not 1 <= options.attempt <= count:
        raise InputError(f"There is no attempt {options.attempt}: the run's last is {count}.")
    number = options.attempt or 1
    while number <= (options.attempt or len(found.journal.read().attempts)):
        output.remark(f"--- Attempt {number}")
        _print_attempt(found, number, options.follow, options.json)
        number += 1
    return 0


def _print_attempt(run: Run, number: int, follow: bool, as_json: bool) -> None:
    chunks = Chunks(run.store, number, "log")
    shown = 0
    warned = False
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a chunk may end inside a character
    while True:
        outcome = run.journal.read().attempts[number - 1].outcome  # read first: a job writes its log before its outcome
        for chunk_number, data in chunks.after(shown):
            shown = chunk_number
            lines = decoder.decode(data).splitlines()
            if as_json:
                lines = [json.dumps({"attempt": number, "line": line}) for line in lines]
            if lines:
                output.say("\n".join(lines))
        if outcome:
            output.remark(f"--- Attempt {number} ended ({outcome.headline()})")
        if outcome or not follow:
            return
        if not warned and read_status(run) == "silent":
            warned = True
            output.remark("--- The job has written no heartbeat for over a minute.")
        time.sleep(0.5)
