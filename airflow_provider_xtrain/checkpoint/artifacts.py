"""The checksums of a script's artifacts, which are stored beside them so that a download can be verified."""

import json
import posixpath
from dataclasses import dataclass, field

from ..run.errors import DamagedCheckpointError
from ..run.journal.entries import Manifest
from ..run.journal.folder import Run, attempt_path
from ..run.store import Store
from ..run.values import encode
from .transfer import for_each_file

CHECKSUMS_FILE = ".xtrain-artifacts.json"


@dataclass(frozen=True)
class Contents:
    files: Manifest = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)


def artifacts_path(attempt: int, trial: str = "", stage: int = 0) -> str:
    """The folder for what workers leave. Each trial, and each stage of a Ray program, has one inside the attempt's."""
    parts = [attempt_path(attempt, "artifacts"), f"stage-{stage}" if stage else "", trial]
    return "/".join(filter(None, parts))


def write_checksums(store: Store, path: str, contents: Contents) -> None:
    store.write(f"{path}/{CHECKSUMS_FILE}", encode(contents))


def read_contents(store: Store, sizes: dict[str, int]) -> Contents:
    """What a folder with these files should hold. A sweep's artifacts have checksums in each trial's folder."""
    checksum_files = [name for name in sizes if posixpath.basename(name) == CHECKSUMS_FILE]
    contents = Contents({name: {"size": size} for name, size in sizes.items() if name not in checksum_files})
    for name in checksum_files:
        prefix = name.removesuffix(CHECKSUMS_FILE)
        try:
            listed = json.loads(store.read(name) or b"")
        except ValueError:
            raise DamagedCheckpointError(f"{store.uri}/{name} is damaged.") from None
        contents.files.update({prefix + path: about for path, about in listed["files"].items()})
        contents.folders.extend(prefix + path for path in listed["folders"])
        contents.links.update({prefix + path: target for path, target in listed["links"].items()})
    return contents


def copy_earlier_trials(run: Run, attempt: int, stage: int = 0) -> None:
    """Add the artifacts of trials that ended in earlier attempts to this attempt's."""
    present = set(run.store.names(artifacts_path(attempt, stage=stage)))
    for earlier in range(attempt - 1, 0, -1):
        for trial in set(run.store.names(artifacts_path(earlier, stage=stage))) - present:
            copy_folder(run.store, artifacts_path(earlier, trial, stage), artifacts_path(attempt, trial, stage))
            present.add(trial)


def copy_folder(store: Store, source: str, target: str) -> None:
    sizes = store.files(source)
    for_each_file(lambda name: store.copy(f"{source}/{name}", f"{target}/{name}", sizes[name]), sizes)
