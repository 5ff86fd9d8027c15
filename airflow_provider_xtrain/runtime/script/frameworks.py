"""Callbacks that pass on what Transformers and Lightning log, and say when their saves have ended."""

import importlib
import numbers
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from ...run.values import Json, plain_metrics
from ..common.after_import import after_import
from ..worker.session import WorkerSession

_ENTRY_POINTS = f"""\
[lightning.pytorch.callbacks_factory]
xtrain = {__name__}:for_lightning
[pytorch_lightning.callbacks_factory]
xtrain = {__name__}:for_pytorch_lightning
"""


class SaveEvents(Protocol):
    def hooks_installed(self) -> None: ...
    def save_began(self) -> None: ...
    def save_ended(self, metrics: Json) -> None: ...


_active: tuple[WorkerSession, SaveEvents | None]
"""The frameworks make the callbacks, with no arguments."""


@contextmanager
def framework_callbacks(session: WorkerSession, saves: SaveEvents | None) -> Iterator[None]:
    global _active
    _active = session, saves
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(dir=session.scratch))
        (package := Path(folder, "xtrain_callbacks-1.dist-info")).mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: xtrain-callbacks\nVersion: 1\n")
        (package / "entry_points.txt").write_text(_ENTRY_POINTS)
        sys.path.append(folder)
        stack.callback(lambda: sys.path.remove(folder) if folder in sys.path else None)
        stack.enter_context(after_import("transformers.trainer", lambda: _add_to_transformers(stack)))
        yield


def for_lightning() -> Any:
    return _subclass(_Lightning, "lightning.pytorch", "Callback")()


def for_pytorch_lightning() -> Any:
    return _subclass(_Lightning, "pytorch_lightning", "Callback")()


def _add_to_transformers(until: ExitStack) -> None:
    defaults = sys.modules["transformers.trainer"].DEFAULT_CALLBACKS
    defaults.append(callback := _subclass(_Transformers, "transformers.trainer_callback", "TrainerCallback"))
    until.callback(defaults.remove, callback)


def _subclass(methods: type, module: str, base: str) -> type:
    return type("XTrainCallback", (methods, getattr(importlib.import_module(module), base)), {})


def _log(step: int, values: Mapping[str, Any]) -> Json:
    session, metrics = _active[0], _numbers(step, values)
    if len(metrics) > 1:
        session.log(step, metrics)
        session.send_lines()
    return metrics


def _numbers(step: int, values: Mapping[str, Any]) -> Json:
    scalars = {
        name: one for name, one in values.items() if isinstance(one, numbers.Real) or getattr(one, "ndim", 1) == 0
    }
    return plain_metrics(scalars) | {"step": step}


def _save_events(world_size: int) -> SaveEvents | None:
    """A hook waits for all ranks, so it is of use only if the framework runs on all."""
    session, saves = _active
    if saves is None or world_size != session.rank_info.world_size:
        return None
    saves.hooks_installed()
    return saves


class _Transformers:
    def __init__(self) -> None:
        self._saves: SaveEvents | None = None
        self._logged: Json = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves = _save_events(args.world_size)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        self._logged = self._of_step(state.global_step) | _log(state.global_step, logs or {})

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saves:
            self._saves.save_ended(self._of_step(state.global_step))

    def _of_step(self, step: int) -> Json:
        return self._logged if self._logged.get("step") == step else {"step": step}


class _Lightning:
    """Lightning has a hook before a save and none after. The save has ended at whichever hook comes next."""

    def __init__(self) -> None:
        self._saves: SaveEvents | None = None
        self._saving: Json | None = None
        self._names_of_steps: set[str] = set()
        self._names_of_epochs: set[str] = set()
        """Lightning keeps their last values through the next epoch, where they would be logged again."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        is_async = "Async" in type(trainer.strategy.checkpoint_io).__name__
        self._saves = None if is_async else _save_events(trainer.world_size)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._end_save()
        if trainer.global_step % (trainer.log_every_n_steps or 50) == 0 or not self._names_of_steps:
            values = {name: one for name, one in trainer.callback_metrics.items() if name not in self._names_of_epochs}
            self._names_of_steps.update(values)
            _log(trainer.global_step, values)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_save()
        if not trainer.sanity_checking:
            self._names_of_epochs.update(trainer.callback_metrics.keys() - self._names_of_steps)
            _log(trainer.global_step, trainer.callback_metrics)

    on_validation_end = on_test_end = on_train_epoch_end

    def on_save_checkpoint(self, trainer: Any, *_: Any) -> None:
        if self._saves:
            self._saves.save_began()
            self._saving = _numbers(trainer.global_step, trainer.callback_metrics)

    def _end_save(self, *_: Any, **__: Any) -> None:
        metrics, self._saving = self._saving, None
        if self._saves and metrics:
            self._saves.save_ended(metrics)

    on_train_batch_start = on_train_epoch_start = on_validation_start = on_train_end = teardown = _end_save
