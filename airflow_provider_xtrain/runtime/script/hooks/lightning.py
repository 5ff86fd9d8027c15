"""Makes a Lightning `Trainer` resume by itself, and passes on what it logs and when it has saved."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ....run.values import Json
from ...common.after_import import after_import
from .frameworks import Frameworks, callback_class, scalars
from .wrapping import wrapping

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


@contextmanager
def hooking_lightning(frameworks: Frameworks) -> Iterator[None]:
    def install(package: str) -> None:
        trainer = sys.modules[package].Trainer
        callback = callback_class(_Callback, package, "Callback", frameworks)
        stack.enter_context(wrapping(trainer, "__init__", functools.partial(_init, callback)))
        stack.enter_context(wrapping(trainer, "fit", functools.partial(_fit, frameworks)))
        stack.enter_context(wrapping(trainer, "save_checkpoint", _save_checkpoint))

    with ExitStack() as stack:
        for package in _PACKAGES:
            stack.enter_context(after_import(package, functools.partial(install, package)))
        yield


def _init(callback: type, original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    # Lightning keeps the callbacks that save at the end of the list.
    before_savers = len(trainer.callbacks) - len(trainer.checkpoint_callbacks)
    trainer.callbacks.insert(before_savers, callback())


def _fit(frameworks: Frameworks, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    save = frameworks.next_training()
    if save:
        call.arguments["ckpt_path"] = save
    return original(*call.args, **call.kwargs)


def _save_checkpoint(
    original: Callable[..., Any], trainer: Any, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(trainer, filepath, weights_only, *args, **kwargs)
    for callback in trainer.callbacks:
        if isinstance(callback, _Callback) and callback.is_training:
            callback.saved(trainer, os.fspath(filepath), can_resume=not weights_only)


class _Callback:
    """Lightning may write a second file and delete an old one, so a save is over at whichever hook comes next."""

    frameworks: Frameworks

    def __init__(self) -> None:
        self.is_training = False
        self._metrics_of_save: Json | None = None
        self._names_of_steps: set[str] = set()
        self._names_of_epochs: set[str] = set()
        """The metrics of whole epochs. Lightning still has them in the next epoch, whose steps leave them out."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Keep each `ModelCheckpoint` in its folder. In a resumed run's new `version_N`, it would forget its best."""
        if stage != "fit":
            return
        folders = self.frameworks.record.get("folders", [])
        for callback, folder in zip(trainer.checkpoint_callbacks, folders, strict=False):
            if getattr(callback, "dirpath", "") is None:
                callback.dirpath = folder

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.is_training = True
        self.frameworks.record["folders"] = [getattr(saver, "dirpath", None) for saver in trainer.checkpoint_callbacks]
        self.frameworks.training_began(trainer.global_step, trainer.world_size)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._end_save(trainer)
        self.frameworks.reached(trainer.global_step)
        if trainer.global_step % (trainer.log_every_n_steps or 50) == 0 or not self._names_of_steps:
            values = {
                name: value for name, value in trainer.callback_metrics.items() if name not in self._names_of_epochs
            }
            self._names_of_steps.update(values)
            self.frameworks.log(trainer.global_step, values)
        if self.frameworks.should_save_now():
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(folder, f"interrupted-step={trainer.global_step}.ckpt"))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_save(trainer)
        if not trainer.sanity_checking:
            self._names_of_epochs.update(trainer.callback_metrics.keys() - self._names_of_steps)
            self.frameworks.log(trainer.global_step, trainer.callback_metrics)

    on_validation_end = on_test_end = on_train_epoch_end

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        """Commit the last save, and fetch the best one on every node, as the script may load it next."""
        if self.is_training:
            self.is_training = False
            self._report_save(trainer, loads_best_next=True)

    def saved(self, trainer: Any, path: str, can_resume: bool) -> None:
        self.frameworks.add_save(path, can_resume)
        self._metrics_of_save = scalars(trainer.callback_metrics)

    def _end_save(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._metrics_of_save is not None:
            self._report_save(trainer, loads_best_next=False)

    on_train_batch_start = on_train_epoch_start = on_validation_start = on_train_end = _end_save

    def _report_save(self, trainer: Any, loads_best_next: bool) -> None:
        metrics = self._metrics_of_save or {}
        self._metrics_of_save = None
        ranking = [saver for saver in trainer.checkpoint_callbacks if getattr(saver, "monitor", None)]
        self.frameworks.save_ended(metrics, [saver.best_model_path for saver in ranking], loads_best_next)
