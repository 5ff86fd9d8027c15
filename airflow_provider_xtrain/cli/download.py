"""Fetch a checkpoint, verify it against its commit, and print its folder. A failure leaves no files.

Of a training it takes the latest checkpoint, and of a sweep the latest of the best trial.

examples:
  xtrain download s3://ml/runs/train.main model --best
  xtrain download s3://ml/runs/train.main/gen-1/attempts/2/checkpoints/000012-4f9c1a
"""

import argparse
import logging
from pathlib import Path

from ..run.errors import DamagedCheckpointError
from ..run.journal.entries import size_of
from ..run.store import Access
from . import choosing, output
from .transfer import download_progress

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    parser.add_argument(
        "target", metavar="DIR", nargs="?", help="a new or empty folder (default: the checkpoint's name)"
    )
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    access = Access(outage_timeout=60)
    ref = choosing.find(options)
    while True:
        folder = Path(options.target or ref.uri.rpartition("/")[2]).expanduser().absolute()
        try:
            contents = ref.for_download(access)
            size = size_of(contents.files)
            with download_progress("Downloading", size) as on_bytes:
                contents.download_to_empty_folder(access, folder, on_bytes)
            break
        except DamagedCheckpointError as error:
            newer = choosing.find(options)
            if newer == ref:
                raise
            log.debug("The download of a dropped checkpoint failed: %s", error)
            output.remark(f"The run dropped {ref.uri} meanwhile, so this takes the newer one.")
            ref = newer
    report = {"checkpoint": ref.uri, "folder": str(folder), "files": len(contents.files), "bytes": size}
    output.answer(options.json, report, str(folder))
    return 0
