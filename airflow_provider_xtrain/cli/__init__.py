"""The `xtrain` command. Each subcommand is a module with `add_arguments` and `run`, imported only when it is named."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..run.errors import CredentialsError, InputError, XTrainError

log = logging.getLogger(__name__)

COMMANDS = {
    "demo": "run the example on a local Airflow and Ray",
    "check": "try a cluster and a storage, and say how to fix what fails",
    "run": "train or sweep without Airflow; running it again resumes",
    "list": "list the runs in a storage",
    "show": "show a run's attempts, checkpoints and result",
    "logs": "print what a run's jobs printed",
    "verify": "check a run's journal, and its checkpoints against their checksums",
    "download": "fetch a checkpoint, verified",
    "export": "write a Loop checkpoint's weights as safetensors",
    "stop": "stop a run's job, keeping its checkpoints",
    "rewind": "make a run resume from an earlier checkpoint",
    "protect": "keep a checkpoint from every deletion, or undo that",
    "prune": "delete a run's surplus checkpoints, or whole old runs (a dry run without --yes)",
}

_EPILOG = """\
examples:
  xtrain check --ray-address head:8265 --storage s3://ml/runs
  xtrain run train:main --set lr=1e-3 --num-workers 2
  xtrain show s3://ml/runs/train.main

S3 is reached through the usual AWS_* variables and profiles, and Ray with RAY_AUTH_TOKEN.
Exit codes: 0 done, 1 failed, 2 the input or the set-up must change first, 130 interrupted.
`xtrain COMMAND --help` says more."""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    options = _parse(list(arguments))
    try:
        code = int(options.run(options))
        sys.stdout.flush()
        return code
    except XTrainError as error:
        from .output import remark

        remark(f"xtrain: {error}")
        return 2 if isinstance(error, (InputError, CredentialsError)) else 1
    except KeyboardInterrupt:
        log.debug("The command was interrupted.")
        return 130
    except BrokenPipeError:
        log.debug("Standard output was closed, as by `| head`.")
        discard = os.open(os.devnull, os.O_WRONLY)
        os.dup2(discard, sys.stdout.fileno())  # else Python would complain as it flushes at exit
        return 141


def _parse(arguments: list[str]) -> argparse.Namespace:
    """In `run`, what follows `--` is for the script."""
    chosen = arguments[0] if arguments else ""
    parser = _parser(chosen)
    if chosen != "run" or "--" not in arguments:
        return parser.parse_args(arguments)
    end = arguments.index("--")
    return parser.parse_args(arguments[:end], argparse.Namespace(args=arguments[end + 1 :]))


def _parser(chosen: str) -> argparse.ArgumentParser:
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="xtrain", description="Ray training that resumes.", epilog=_EPILOG, formatter_class=as_written
    )
    parser.add_argument("--version", action="version", version=f"xtrain {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # Abbreviated options would stop working whenever a new one made them ambiguous.
        command = commands.add_parser(name, help=summary, formatter_class=as_written, allow_abbrev=False)
        if name == chosen:
            module_name = "listing" if name == "list" else name
            module = import_module(f"{__name__}.{module_name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
