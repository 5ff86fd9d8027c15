"""The user's `ray.tune.Callback`s, and the upload of the files that loggers among them write."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ray import tune

from ...run.arguments.spec import Sweep
from ...run.errors import InputError, XTrainError
from ...run.store import Access
from ..common.process import say
from ..common.user_code import load
from ..ray_compat.tune_controller import interrupting

UPLOAD_EVERY = 60.0
_ACCESS = Access(outage_timeout=10)
"""The sweep waits during an upload, so an outage is not waited out for long."""


def make_callbacks(sweep: Sweep) -> list[Any]:
    callbacks = []
    for options in map(dict, sweep.callbacks):
        path = options.pop("name")
        found = load(path, "The callback")
        try:
            callback = found(**options) if callable(found) else found
        except TypeError as error:
            raise InputError(f"The callback {path!r} cannot be made with the options {options}: {error}") from error
        if not isinstance(callback, tune.Callback):
            raise InputError(
                f"The callback {path!r} must be a ray.tune.Callback. A ray.train.UserCallback goes in trainer_options."
            )
        callbacks.append(callback)
    return callbacks


@contextmanager
def attached(callbacks: Sequence[Any], run_uri: str, folder: str) -> Iterator[list[Any]]:
    """Yields the callbacks to give to Tune. `folder` is where in the run the loggers' files go."""
    hooks = [name for name in vars(tune.Callback) if name.startswith("on_")]
    for callback, hook in product(callbacks, hooks):
        setattr(callback, hook, partial(_call_or_interrupt, getattr(callback, hook)))
    try:
        yield [*callbacks, _LoggerFiles(run_uri, folder)] if callbacks else []
    finally:
        for callback, hook in product(callbacks, hooks):
            vars(callback).pop(hook, None)


def _call_or_interrupt(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Tune would take a callback's exception for the trial's."""
    with interrupting():
        hook(*args, **kwargs)


class _LoggerFiles(tune.Callback):  # type: ignore[misc]
    """Loggers write to a folder for each trial on the controller's node. This copies it to the run."""

    def __init__(self, run_uri: str, folder: str) -> None:
        self._run_uri = run_uri
        self._folder = folder
        self._uploaded_at: dict[str, float] = {}
        self._versions: dict[Path, tuple[int, int]] = {}

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any) -> None:
        last_upload = self._uploaded_at.setdefault(trial.trial_id, time.monotonic())
        if time.monotonic() - last_upload > UPLOAD_EVERY:
            self._upload(trial)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._upload(trial)

    on_trial_error = on_trial_complete

    def on_experiment_end(self, trials: Any, **_: Any) -> None:
        for trial in trials:
            self._upload(trial)

    def _upload(self, trial: Any) -> None:
        self._uploaded_at[trial.trial_id] = time.monotonic()
        store = _ACCESS.open(self._run_uri)
        folder = Path(trial.local_path)
        try:
            for file in filter(Path.is_file, folder.rglob("*")):
                stat = file.stat()
                version = (stat.st_size, stat.st_mtime_ns)
                if self._versions.get(file) != version:
                    store.write(f"{self._folder}/{trial.trial_id}/{file.relative_to(folder)}", file.read_bytes())
                    self._versions[file] = version
        except (OSError, XTrainError) as error:
            say(f"WARNING: could not store the loggers' files of trial {trial.trial_id}: {error}")
