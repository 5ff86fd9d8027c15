"""Choosing one checkpoint of a run, for the commands that fetch one."""

import argparse

from ..checkpoint.ref import CheckpointRef, is_in_a_run
from ..checkpoint.retention import best_checkpoint, best_of, checkpoint_paths
from ..run.arguments.location import locate
from ..run.errors import InputError, suggest
from ..run.journal.entries import Checkpoint
from ..run.journal.state import State, chosen_stage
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


def find(options: argparse.Namespace) -> CheckpointRef:
    uri = locate(options.uri, "URI")
    if is_in_a_run(uri):
        if has_choice(options):
            raise InputError("--best, --step, --trial and --stage choose within a run. This URI names one checkpoint.")
        return CheckpointRef.find(uri, locations.ACCESS)
    found = locations.find_run(uri)
    checkpoint = _choose(chosen_stage(found.journal.read(), options.stage), options)
    return CheckpointRef.of(found, checkpoint)


def _choose(state: State, options: argparse.Namespace) -> Checkpoint:
    kept = state.kept()
    if not kept:
        raise InputError("The run has no checkpoint. Its function must pass one to ray.train.report.")
    trials = {checkpoint.trial for checkpoint in kept}
    if options.trial and options.trial not in trials:
        raise InputError(f"No trial {options.trial!r} has a checkpoint. {suggest(options.trial, filter(None, trials))}")
    if options.trial or len(trials) > 1:
        kept = state.kept(options.trial or _leading_trial(state, options.best))
    if options.best:
        return _best_or_latest(kept, state)
    chosen = [checkpoint for checkpoint in kept if options.step in (None, checkpoint.step)]
    if not chosen:
        steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
        raise InputError(f"No checkpoint of step {options.step} is kept. These steps are: {steps}.")
    return chosen[-1]


def _leading_trial(state: State, wants_best: bool) -> str:
    """The trial whose checkpoint the result names, or else the best so far."""
    key = "best_checkpoint" if wants_best else "checkpoint"
    path = (state.result or {}).get(key)
    named = next((checkpoint for checkpoint in state.kept() if checkpoint.path == path), None)
    leader = named or best_checkpoint(state)
    if leader is None or not leader.trial:
        raise InputError("No trial of this sweep can be ranked. Name one with --trial.")
    return leader.trial


def _best_or_latest(kept: list[Checkpoint], state: State) -> Checkpoint:
    """The checkpoint that a result would name as its best."""
    spec = state.claimed_spec
    if not best_of(kept, spec) and not kept[-1].framework_best:
        output.remark("No checkpoint can be ranked by a metric, so the latest finite one counts as the best.")
    path = checkpoint_paths(kept, spec)["best_checkpoint"]
    return next(checkpoint for checkpoint in kept if checkpoint.path == path)
