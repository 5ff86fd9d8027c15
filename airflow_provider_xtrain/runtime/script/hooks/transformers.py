"""Makes a Transformers `Trainer` resume by itself, and passes on what it logs and when it has saved."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ...common.after_import import after_import
from .frameworks import Frameworks, callback_class
from .wrapping import wrapping


@contextmanager
def hooking_transformers(frameworks: Frameworks) -> Iterator[None]:
    def train(
        original: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        save = frameworks.next_training()
        return original(trainer, save or resume_from_checkpoint, *args, **kwargs)

    def install() -> None:
        module = sys.modules["transformers.trainer"]
        callback = callback_class(_Callback, "transformers.trainer_callback", "TrainerCallback", frameworks)
        module.DEFAULT_CALLBACKS.append(callback)
        stack.callback(module.DEFAULT_CALLBACKS.remove, callback)
        stack.enter_context(wrapping(module.Trainer, "train", train))

    with ExitStack() as stack:
        stack.enter_context(after_import("transformers.trainer", install))
        yield


class _Callback:
    frameworks: Frameworks
    _smallest_weights: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        trained = (weights for weights in model.parameters() if weights.requires_grad and weights.numel())
        self._smallest_weights = min(trained, key=lambda weights: weights.numel(), default=None)
        self.frameworks.training_began(state.global_step, args.world_size)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.frameworks.reached(state.global_step)
        if self._has_diverged():
            self.frameworks.log(state.global_step, {"loss": math.nan})
        if self.frameworks.should_save_now():
            control.should_save = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        values = dict(logs or {})
        if self._has_diverged():
            for name in values.keys() & {"loss", "train_loss"}:
                values[name] = math.nan
        self.frameworks.log(state.global_step, values)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_hyper_param_search:
            folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            self.frameworks.add_save(folder, can_resume=not args.save_only_model)
        self._save_ended(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop and args.load_best_model_at_end:
            self._save_ended(args, state, control)

    def _has_diverged(self) -> bool:
        """Whether the weights hold a NaN. Transformers leaves NaN losses out of what it logs."""
        weights = self._smallest_weights
        if weights is None:
            return False
        if hasattr(weights, "to_local"):
            weights = weights.to_local()
        is_in_memory = weights.untyped_storage().size() > 0  # FSDP frees it between steps
        return is_in_memory and bool(weights.isnan().any())

    def _save_ended(self, args: Any, state: Any, control: Any) -> None:
        loads_best_next = control.should_training_stop and args.load_best_model_at_end
        self.frameworks.save_ended({}, [state.best_model_checkpoint], loads_best_next)
