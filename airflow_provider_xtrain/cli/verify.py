"""Read a run's whole journal, and check every file of every kept checkpoint against its checksum.

It changes nothing. The exit code is 1 if anything is damaged or missing.
"""

from __future__ import annotations

import argparse

from ..checkpoint.reader import CheckpointRef
from ..run.entries import Checkpoint
from ..run.errors import DamagedCheckpointError, InputError
from ..run.folder import Run
from ..run.store import Access
from ..run.values import Json
from . import locations, output
from .summary import size_of
from .transfer import metered


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    try:
        kept = _committed(found)
        journal_problem = _check_journal(found)
    except InputError as error:
        kept, journal_problem = [], str(error)
    with metered(found.access, "Verifying", sum(map(size_of, kept))) as access:
        verdicts = [verdict for one in kept if (verdict := _check(found, one, access))]
    problems = [problem for problem in (journal_problem, *(one["problem"] for one in verdicts)) if problem]
    if options.json:
        output.print_json({"run_uri": found.uri, "sound": not problems, "problems": problems, "checkpoints": verdicts})
    else:
        _print(verdicts, problems)
    return 1 if problems else 0


def _committed(run: Run) -> list[Checkpoint]:
    """With a sweep's own state, which it needs to resume."""
    return [one for some in run.journal.read().checkpoints.values() for one in some]


def _check_journal(run: Run) -> str | None:
    """Other readers start at a snapshot, and so never miss an early entry."""
    with output.progress() as bar:
        total = run.journal.state.length
        present = sum(1 for _ in bar.track(run.journal.entries(), total, description="Reading the journal"))
    if missing := run.journal.state.length - present:
        return f"{run.uri}/journal lacks {missing} of its entries. Restore them, and keep expiry rules away from runs."
    return None


def _check(run: Run, checkpoint: Checkpoint, access: Access) -> Json | None:
    uri, problem = run.uri_of(checkpoint.path), None
    try:
        CheckpointRef(uri, checkpoint.files).download(access, None)
    except DamagedCheckpointError as error:
        if checkpoint not in _committed(run):  # a live attempt dropped it meanwhile
            return None
        problem = str(error)
    return {"uri": uri, "step": checkpoint.step, "sound": problem is None, "problem": problem}


def _print(verdicts: list[Json], problems: list[str]) -> None:
    if verdicts:
        rows = [("sound" if one["sound"] else "damaged", one["step"], one["uri"]) for one in verdicts]
        output.table(("Status", "Step", "Checkpoint"), rows)
    for problem in problems:
        output.say(problem)
    if not problems:
        output.say(
            "The journal and every checkpoint are sound." if verdicts else "The run has no checkpoint to verify."
        )
    elif not all(one["sound"] for one in verdicts):
        output.say("A retry resumes from the newest sound checkpoint, and fails if there is none.")
