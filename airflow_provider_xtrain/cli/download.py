"""Fetch a checkpoint, verify it against its commit, and print its folder. A failure leaves no files.

Of a training it takes the latest checkpoint, and of a sweep the latest of the best trial.

examples:
  xtrain download s3://ml/runs/train.main model --best
  xtrain download s3://ml/runs/train.main/gen-1/attempts/2/checkpoints/000012-4f9c1a
"""

import argparse
import re
from pathlib import Path

from ..checkpoint.reader import CheckpointRef
from ..checkpoint.retention import best_checkpoint, ranked
from ..run.entries import Checkpoint, size_of
from ..run.errors import DamagedCheckpointError, InputError, suggest
from ..run.state import State
from ..run.store import Access
from . import locations, output
from .transfer import download_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("uri", metavar="URI", help="a run_uri, the folder above it, or one checkpoint's URI")
    parser.add_argument(
        "target", metavar="DIR", nargs="?", help="a new or empty folder (default: the checkpoint's name)"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="take the best by the run's metric")
    which.add_argument("--step", type=int, metavar="N", help="take that of this step")
    parser.add_argument("--trial", metavar="ID", help="in a sweep, take one of this trial's")
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    access = Access(outage_timeout=60)
    ref = _find(options, access)
    while True:
        folder, size = Path(options.target or ref.uri.rpartition("/")[2]).expanduser().absolute(), size_of(ref.files)
        try:
            with download_progress("Downloading", size) as on_bytes:
                ref.download_to_empty_folder(access, folder, on_bytes)
            break
        except DamagedCheckpointError:
            if (newer := _find(options, access)) == ref:
                raise
            output.remark(f"The run dropped {ref.uri} meanwhile, so this takes the newer one.")
            ref = newer
    if options.json:
        output.print_json({"checkpoint": ref.uri, "folder": str(folder), "files": len(ref.files), "bytes": size})
    else:
        output.say(str(folder))
    return 0


def _find(options: argparse.Namespace, access: Access) -> CheckpointRef:
    uri = locations.locate(options.uri, "URI")
    if re.search(r"/gen-\d+/attempts/\d+/checkpoints/[^/]+$", uri):
        if options.best or options.step is not None or options.trial:
            raise InputError("--best, --step and --trial choose within a run, and this URI names one checkpoint.")
        return CheckpointRef.find(uri, access)
    found = locations.find_run(uri)
    checkpoint = _choose(found.journal.read(), options)
    return CheckpointRef.of(found, checkpoint)


def _choose(state: State, options: argparse.Namespace) -> Checkpoint:
    if not (kept := state.kept()):
        raise InputError("The run has no checkpoint. Its function must pass one to ray.train.report.")
    trials = {one.trial for one in kept}
    if options.trial and options.trial not in trials:
        raise InputError(f"No trial {options.trial!r} has a checkpoint. {suggest(options.trial, filter(None, trials))}")
    if options.trial or len(trials) > 1:
        named = (state.result or {}).get("best_checkpoint" if options.best else "checkpoint")
        leader = next((one for one in kept if one.path == named), None) or best_checkpoint(state)
        if not (trial := options.trial or (leader.trial if leader else None)):
            raise InputError("No trial of this sweep can be ranked. Name one with --trial.")
        kept = state.kept(trial)
    if options.best:
        if (best := next(iter(ranked(kept, state.claimed_spec)), None)) is None:
            output.remark("No checkpoint can be ranked by a metric, so the latest counts as the best.")
        return best or kept[-1]
    if chosen := [one for one in kept if options.step in (None, one.step)]:
        return chosen[-1]
    steps = ", ".join(str(one.step) for one in kept)
    raise InputError(f"No checkpoint of step {options.step} is kept. These steps are: {steps}.")
