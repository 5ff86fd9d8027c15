"""Finding the storage and the run that a command names."""

import argparse
import os

from ..run.arguments.location import local_home, locate
from ..run.errors import InputError
from ..run.journal.folder import Run
from ..run.store import Access

ACCESS = Access(outage_timeout=10)
"""Someone is waiting at a terminal, so a silent server is reported soon."""

STORAGE_VARIABLE = "AIRFLOW__XTRAIN__STORAGE"
STORAGE_HELP = f"s3://bucket/prefix, a folder or an fsspec URL (default: ${STORAGE_VARIABLE})"


def choose_storage(given: str | None, embedded: bool) -> str:
    """Only the embedded Ray, which runs on this machine, has a default storage."""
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
    run = Run.find(uri, ACCESS)
    if not run.exists():
        raise InputError(f"There is no run at {uri}. `xtrain list STORAGE` shows the runs of a storage.")
    return run


def add_stage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stage", type=int, metavar="N", help="in a Ray program, this stage (default: the current)")
