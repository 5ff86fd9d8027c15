"""Make a run resume from an earlier checkpoint. Then clear its task, or run it again.

The run may have failed, stopped or finished. The later checkpoints are abandoned: nothing
resumes from them. Their files stay until `xtrain prune`, and until then --undo brings them back.
"""

import argparse

from ..lifecycle.reopening import rewind, undo_rewind
from . import locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--step", type=int, metavar="N", help="a step that `xtrain show` lists")
    target.add_argument("--undo", action="store_true", help="take the last rewind back, and what was trained since")
    locations.add_stage(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    if options.undo:
        entry = undo_rewind(found, options.stage)
    else:
        entry = rewind(found, options.step, options.stage)
    abandoned = [found.uri_of(path) for path in entry.abandoned]
    checkpoint = found.journal.state.kept()[-1]
    uri = found.uri_of(checkpoint.path)
    if checkpoint.not_finite:
        output.remark(f"WARNING: {checkpoint.not_finite} was NaN or infinite at that step too.")
    elif not found.journal.state.work.is_sound(checkpoint):
        output.remark("WARNING: the loss at that step was far above that of earlier checkpoints.")
    output.answer(
        options.json,
        {"run_uri": found.uri, "step": checkpoint.step, "checkpoint": uri, "abandoned": abandoned},
        f"The run now resumes from step {checkpoint.step}. Checkpoints abandoned: {len(abandoned)}.",
        "Clear its task, or run it again. To change a value of its config, name that in may_change.",
    )
    return 0
