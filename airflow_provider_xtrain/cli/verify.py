"""Read a run's whole journal, and check every file of every kept checkpoint against its checksum.

It changes nothing. The exit code is 1 if anything is damaged or missing.
"""

import argparse
import logging
from dataclasses import replace

from ..checkpoint.listing import Listing
from ..checkpoint.ref import CheckpointRef
from ..checkpoint.transfer import OnBytes
from ..run.errors import DamagedCheckpointError, InputError
from ..run.journal.entries import LISTING_FILE, Checkpoint
from ..run.journal.folder import Run, is_shared_file
from ..run.values import Json
from . import locations, output
from .transfer import download_progress

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    try:
        kept = _committed(found)
        journal_problem = _check_journal(found)
    except InputError as error:
        kept = []
        journal_problem = str(error)
    findings: list[Json] = []
    while kept:
        with download_progress("Verifying", sum(checkpoint.size for checkpoint in kept)) as on_bytes:
            results = [_check(found, checkpoint, on_bytes) for checkpoint in kept]
        findings += filter(None, results)
        # If the run dropped them all meanwhile, nothing was checked, so go on with those that it has now.
        kept = [] if findings else _committed(found)
    problems = [finding["problem"] for finding in findings if finding["problem"]]
    if journal_problem:
        problems.insert(0, journal_problem)
    else:
        problems += _check_stages(found)
    if options.json:
        output.print_json({"run_uri": found.uri, "sound": not problems, "problems": problems, "checkpoints": findings})
    else:
        _print(findings, problems)
    return 1 if problems else 0


def _committed(run: Run) -> list[Checkpoint]:
    """The run's checkpoints, including Tune's state, which a sweep needs to resume."""
    return run.journal.read().committed


def _check_stages(run: Run) -> list[str]:
    """Check what each finished stage of a Ray program has stored in order to return at once."""
    problems = []
    for stage in run.journal.state.stages:
        if stage.result is None:
            continue
        try:
            CheckpointRef.find(run.uri_of(stage.result["stored"]), run.access).download(run.access, None)
        except (DamagedCheckpointError, InputError) as error:
            problems.append(f"The result of stage {stage.number} is damaged: {error}")
    return problems


def _check_journal(run: Run) -> str | None:
    """Other readers start at the snapshot, so only this notices a missing early entry."""
    with output.progress() as bar:
        total = run.journal.state.length
        present = sum(1 for _ in bar.track(run.journal.entries(), total, description="Reading the journal"))
    missing = run.journal.state.length - present
    if missing:
        return f"{run.uri}/journal lacks {missing} of its entries. Restore them, and keep expiry rules away from runs."
    return None


def _check(run: Run, checkpoint: Checkpoint, on_bytes: OnBytes) -> Json | None:
    uri = run.uri_of(checkpoint.path)
    problem = None
    try:
        ref = CheckpointRef(uri, checkpoint.files)
        ref.download(run.access, None, on_bytes)
        if LISTING_FILE in checkpoint.files:
            _shared_files(ref, run).download(run.access, None, on_bytes)
    except DamagedCheckpointError as error:
        if checkpoint not in _committed(run):
            log.debug("A live attempt dropped the checkpoint while it was verified: %s", error)
            return None
        problem = str(error)
    return {"uri": uri, "step": checkpoint.step, "sound": problem is None, "problem": problem}


def _shared_files(ref: CheckpointRef, run: Run) -> CheckpointRef:
    """The files of a script's working folder that are in no checkpoint's own folder."""
    listing = Listing.read(run.access.open(ref.uri), ref.files)
    shared = {name: item for name, item in listing.items.items() if is_shared_file(item.stored)}
    return ref.working_folder(replace(listing, items=shared))


def _print(findings: list[Json], problems: list[str]) -> None:
    if findings:
        rows = []
        for finding in findings:
            status = "valid" if finding["sound"] else "damaged"
            rows.append((status, finding["step"], finding["uri"]))
        output.table(("Status", "Step", "Checkpoint"), rows)
    for problem in problems:
        output.say(problem)
    if not problems and findings:
        output.say("The journal and every checkpoint are valid.")
    elif not problems:
        output.say("The run has no checkpoint to verify.")
    elif not all(finding["sound"] for finding in findings):
        output.say("A retry resumes from the newest valid checkpoint, and fails if there is none.")
