"""The `xtrain` command."""

import argparse
import sys
from collections.abc import Sequence

from ..run.errors import InputError, XTrainError
from . import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xtrain", description="Ray training that resumes.")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("demo", help="run the example on a local Airflow and Ray")
    demo.add_arguments(command)
    command.set_defaults(run=demo.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except XTrainError as error:
        print(f"xtrain: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
