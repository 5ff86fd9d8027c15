"""Make a run resume from an earlier checkpoint. Then clear its task, or run it again.

The run may have failed, stopped or finished. The later checkpoints are abandoned: nothing
resumes from them, and their files stay until `xtrain prune`.
"""

import argparse

from ..lifecycle.reopening import rewind
from . import locations, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    parser.add_argument("--step", type=int, metavar="N", required=True, help="a step that `xtrain show` lists")
    locations.add_stage(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    found = locations.find_run(options.uri)
    abandoned = list(map(found.uri_of, rewind(found, options.step, options.stage).abandoned))
    checkpoint = found.journal.state.kept()[-1]
    if checkpoint.not_finite:
        output.remark(f"WARNING: {checkpoint.not_finite} was NaN or infinite at that step too.")
    if options.json:
        uri = found.uri_of(checkpoint.path)
        output.print_json({"run_uri": found.uri, "step": options.step, "checkpoint": uri, "abandoned": abandoned})
    else:
        output.say(f"The run now resumes from step {options.step}. Later checkpoints abandoned: {len(abandoned)}.")
        output.say("Clear its task, or run it again. To change a value of its config, name that in may_change.")
    return 0
