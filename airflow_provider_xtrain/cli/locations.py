"""Finding the storage and the run that a command names."""

import argparse
import os
from pathlib import Path

from ..run.arguments.location import clean_uri, local_home
from ..run.errors import InputError
from ..run.journal.folder import Run
from ..run.store import Access

OUTAGE_TIMEOUT = 10.0
"""Someone is waiting at a terminal, so a silent server is reported soon."""

STORAGE_VARIABLE = "AIRFLOW__XTRAIN__STORAGE"
STORAGE_HELP = f"s3://bucket/prefix, a folder or an fsspec URL (default: ${STORAGE_VARIABLE})"


def locate(given: object, name: str, base: Path = Path()) -> str:
    """A normalised URI. A relative folder starts at `base`."""
    if isinstance(given, str) and given.strip() and "://" not in given:
        given = os.path.abspath(base / os.path.expanduser(given.strip()))
    return clean_uri(given, name)


def choose_storage(given: str | None, embedded: bool) -> str:
    storage = given
    if storage is None:
        storage = os.environ.get(STORAGE_VARIABLE) or None
    if storage is not None:
        return locate(storage, "storage")
    if embedded:
        return str(local_home() / "runs")
    raise InputError("No storage is set. Pass --storage s3://bucket/prefix, or a folder that the cluster mounts too.")


def add_run_uri(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("uri", metavar="RUN_URI", help="a run_uri, or the folder above it for the newest generation")


def find_run(given: str) -> Run:
    uri = locate(given, "RUN_URI")
    run = Run.find(uri, Access(outage_timeout=OUTAGE_TIMEOUT))
    if not run.exists():
        raise InputError(f"There is no run at {uri}. `xtrain list STORAGE` shows the runs of a storage.")
    return run


def add_stage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stage", type=int, metavar="N", help="in a Ray program, this stage (default: the current)")
