"""Choosing one checkpoint of a run, for the commands that fetch one."""

import argparse
import re

from ..checkpoint.ref import CheckpointRef
from ..checkpoint.retention import best_checkpoint, ranked
from ..run.entries import Checkpoint
from ..run.errors import InputError, suggest
from ..run.state import State, chosen_stage
from ..run.store import Access
from . import locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("uri", metavar="URI", help="a run_uri, the folder above it, or one checkpoint's URI")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="take the best by the run's metric")
    which.add_argument("--step", type=int, metavar="N", help="take that of this step")
    parser.add_argument("--trial", metavar="ID", help="in a sweep, take one of this trial's")
    locations.add_stage(parser)


def has_choice(options: argparse.Namespace) -> bool:
    return bool(options.best or options.step is not None or options.trial or options.stage)


def find(options: argparse.Namespace, access: Access) -> CheckpointRef:
    uri = locations.locate(options.uri, "URI")
    if re.search(r"/gen-\d+/attempts/\d+/checkpoints/[^/]+$", uri):
        if has_choice(options):
            raise InputError(
                "--best, --step, --trial and --stage choose within a run, and this URI names one checkpoint."
            )
        return CheckpointRef.find(uri, access)
    found = locations.find_run(uri)
    checkpoint = _choose(chosen_stage(found.journal.read(), options.stage), options)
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
            output.remark("No checkpoint can be ranked by a metric, so the latest finite one counts as the best.")
        return best or next((one for one in reversed(kept) if not one.not_finite), kept[-1])
    if chosen := [one for one in kept if options.step in (None, one.step)]:
        return chosen[-1]
    steps = ", ".join(str(one.step) for one in kept)
    raise InputError(f"No checkpoint of step {options.step} is kept. These steps are: {steps}.")
