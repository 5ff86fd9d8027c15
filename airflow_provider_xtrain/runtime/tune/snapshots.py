"""Storing Tune's state as a committed checkpoint, together with the scheduler's state, which Ray does not save."""

import io
import pickle
import uuid
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.experiment import Trial

from ...checkpoint.ref import CheckpointRef
from ...checkpoint.writer import upload
from ...run.errors import DamagedCheckpointError
from ...run.journal.entries import SWEEP_STATE, Checkpoint
from ...run.journal.folder import Run, attempt_path
from ...run.values import Json
from ..common.process import ACCESS, say
from ..coordinator.commits import Commits
from ..worker.context import AttemptContext

SCHEDULER_FILE = "scheduler.state"
_CONFIGS_FILE = "configs.pkl"
_COPIES = ("state.zip", "state-copy.zip")


def save(run: Run, context: AttemptContext, files: Iterable[Path], scheduler: Any, configs: Json) -> None:
    """`configs` has each trial's config. Tune's own JSON would turn their tuples into lists and keys into text."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in files:
            archive.write(file, file.name)
        archive.writestr(SCHEDULER_FILE, _dump_scheduler(scheduler))
        archive.writestr("trial-ids.txt", "\n".join(configs))
        archive.writestr(_CONFIGS_FILE, cloudpickle.dumps(configs))
    data = buffer.getvalue()
    path = attempt_path(context.attempt, f"checkpoints/{SWEEP_STATE}-{uuid.uuid4().hex[:8]}")
    sources = dict.fromkeys(_COPIES, (lambda: io.BytesIO(data), len(data)))
    manifest = upload(run.store, path, sources)
    checkpoint = Checkpoint(path, manifest, {}, step=0, index=0, trial=SWEEP_STATE)
    context.coordinator.call(Commits.commit, checkpoint)


def fetch(run: Run, folder: Path) -> bool:
    """Unpack the newest valid copy that knows every trial in the journal. False if no trial has started yet."""
    state = run.journal.read()
    if not state.trials:
        return False
    for snapshot in reversed(state.kept(SWEEP_STATE)):
        for name, about in snapshot.files.items():
            try:
                CheckpointRef(run.uri_of(snapshot.path), {name: about}).download(ACCESS, folder)
            except DamagedCheckpointError as error:
                say(f"A copy of Tune's state is damaged, so another is tried: {error}")
                continue
            with zipfile.ZipFile(folder / name) as archive:
                trial_ids = archive.read("trial-ids.txt").decode().split()
                if set(state.trials) <= set(trial_ids):
                    archive.extractall(folder)
                    return True
    raise DamagedCheckpointError(
        f"No valid copy of Tune's state knows all {len(state.trials)} trials, and the sweep will not start over by "
        "itself. Restore the files, or trigger a new DAG run. The trials' checkpoints are untouched."
    )


def stored_configs(folder: Path) -> Json:
    """Returns each trial's config. The snapshots of formats 1 and 2 have none."""
    file = folder / _CONFIGS_FILE
    if not file.exists():
        return {}
    return dict(pickle.loads(file.read_bytes()))


def _dump_scheduler(scheduler: Any) -> bytes:
    """A scheduler refers to Tune's `Trial` objects. Only their ids are pickled."""

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            return value.trial_id if isinstance(value, Trial) else None

    buffer = io.BytesIO()
    Pickler(buffer).dump(vars(scheduler))
    return buffer.getvalue()


def restore_scheduler(scheduler: Any, folder: Path, trials: Mapping[str, Any]) -> None:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, trial_id: str) -> Any:
            return trials[trial_id]

    with (folder / SCHEDULER_FILE).open("rb") as file:
        vars(scheduler).update(Unpickler(file).load())
