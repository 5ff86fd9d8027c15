"""Delete the checkpoints that a run no longer needs. Without --yes, only list them.

These go: checkpoints that were kept only because a sensor pinned them, those beyond --keep,
those that a rewind abandoned, those found damaged, and unfinished uploads of attempts that
have ended. The latest, the best, the protected and those in a result always stay; in a sweep,
of each trial. It is safe while the run trains.

With --older-than, it deletes whole runs below a folder instead. It leaves each task's newest
finished run, live runs, and runs with a pinned or protected checkpoint.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rich.filesize import decimal

from ..checkpoint.deletion import delete_checkpoint
from ..checkpoint.protection import protectors
from ..checkpoint.retention import to_drop
from ..run.arguments.checks import optional, whole
from ..run.arguments.spec import Spec
from ..run.journal.entries import SWEEP_STATE, Checkpoint, Prune
from ..run.journal.folder import shared_files_path
from ..run.journal.state import State
from ..run.values import Json
from . import locations, output
from .prune_runs import prune_runs


@dataclass(frozen=True)
class Plan:
    unpinned: list[str]
    reasons: dict[str, str]
    """Why each folder goes, by its path."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    parser.add_argument(
        "--keep", metavar="N", help="how many checkpoints to keep (default: the run's keep_checkpoints)"
    )
    parser.add_argument("--older-than", metavar="AGE", help="delete the runs that ended longer ago, as in 30d or 12h")
    parser.add_argument("--keep-pinned", action="store_true", help="leave those that sensors handed out")
    parser.add_argument("--yes", action="store_true", help="really delete")
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    if options.older_than is not None:
        return prune_runs(options)
    keep = optional(whole(1))(options.keep, "--keep")
    found = locations.find_run(options.uri)
    protected = protectors(found, release=options.yes)
    folders = found.checkpoint_folders(attempt.number for attempt in found.journal.read().attempts)
    # A dry run releases no protection, and yet it must list all that --yes would delete.
    plan = make_plan(replace(found.journal.read(), protected=protected), folders, keep, options.keep_pinned)

    def make_entry(state: State) -> Prune | None:
        """This runs again if another writer appended meanwhile, so the plan is never based on an old state."""
        nonlocal plan
        plan = make_plan(state, folders, keep, options.keep_pinned)
        if not plan.unpinned and not plan.reasons:
            return None
        return Prune(plan.unpinned, list(plan.reasons))

    if options.yes:
        found.journal.append(make_entry)
    rows = []
    description = "Deleting" if options.yes else "Measuring"
    with output.progress() as bar:
        for path in bar.track(plan.reasons, description=description):
            size = sum(found.store.files(path).values()) + sum(found.store.files(shared_files_path(path)).values())
            rows.append({"uri": found.uri_of(path), "bytes": size, "reason": plan.reasons[path]})
            if options.yes:
                delete_checkpoint(found, path)
    unpinned = list(map(found.uri_of, plan.unpinned))
    report = {"run_uri": found.uri, "dry_run": not options.yes, "checkpoints": rows, "unpinned": unpinned}
    if options.json:
        output.print_json(report)
    else:
        _print(report)
    return 0


def make_plan(state: State, folders: dict[str, int], keep: int | None, keep_pinned: bool) -> Plan:
    results = [state.result, *(stage.result for stage in state.stages)]
    needed = {result.get(name) for result in results if result for name in ("checkpoint", "best_checkpoint")}
    needed.update(state.protected, state.earlier_results)
    if keep_pinned:
        needed.update(state.pins)
    reasons: dict[str, str] = {}
    for policy, kept in _checkpoints_by_trial(state, keep):
        paths = [checkpoint.path for checkpoint in kept]
        if state.is_live(len(state.attempts)):  # the job may be falling back from a damaged checkpoint
            needed.update(paths[-2:])
        dropped = to_drop(kept, policy)
        needed.update(set(paths).difference(dropped))
        for path in dropped:
            reasons[path] = "pinned" if path in state.pins else "surplus"
    committed = {checkpoint.path for checkpoint in state.committed}
    for path, attempt in folders.items():
        if path not in committed and not state.is_live(attempt):  # the live attempt may still be uploading its own
            reasons[path] = "damaged" if path in state.damaged else "left over"
    reasons |= {checkpoint.path: "abandoned" for checkpoint in state.abandoned}
    unpinned = [] if keep_pinned else list(dict.fromkeys(state.pins))
    return Plan(unpinned, {path: reason for path, reason in reasons.items() if path not in needed})


def _checkpoints_by_trial(state: State, keep: int | None) -> Iterator[tuple[Spec, list[Checkpoint]]]:
    """Each training's or trial's checkpoints, in all stages, with the spec by which they are kept."""
    for at_stage in [state.at_stage(stage.number) for stage in state.stages] or [state]:
        policy = at_stage.claimed_spec
        if keep:
            policy = replace(policy, keep_checkpoints=keep, keep_every_steps=None)
        for trial, kept in at_stage.checkpoints.items():
            if trial != SWEEP_STATE:
                yield policy, kept


def _print(report: Json) -> None:
    rows = report["checkpoints"]
    pins = len(report["unpinned"])
    if not rows and not pins:
        output.say("There is nothing to prune.")
        return
    if rows:
        cells = [(row["reason"], decimal(row["bytes"]), row["uri"]) for row in rows]
        output.table(("Why", "Size", "Checkpoint"), cells)
    size = decimal(sum(row["bytes"] for row in rows))
    effect = "Nothing was changed: add --yes to remove them." if report["dry_run"] else "Removed."
    output.say(f"Checkpoints: {len(rows)} ({size}). Pins: {pins}. {effect}")
