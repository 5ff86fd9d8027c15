"""From a spec to one of Ray's trainers."""

import dataclasses
import inspect
import uuid
from pathlib import Path
from typing import Any

from ray.train import DataConfig, FailureConfig, LoggingConfig, RunConfig, ScalingConfig, UserCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ...run.checks import import_path
from ...run.errors import InputError, suggest
from ...run.resources import resource_demand
from ...run.spec import Spec
from ..common.user_code import load
from ..worker.context import AttemptContext
from ..worker.train_function import run_function, run_on_worker
from .script import ScriptConfig, run_script_on_worker

DEFAULT_TRAINER = "ray.train.torch:TorchTrainer"
_SCALING_OPTIONS = ("placement_strategy", "accelerator_type", "label_selector", "elastic_resize_monitor_interval_s")


def build_trainer(context: AttemptContext, datasets: dict[str, Any], callbacks: list[Any], folder: Path) -> Any:
    """`folder` is scratch space for Ray. Ray may restart workers without a limit, as a callback sets that."""
    spec = context.spec
    options = {name: value for name, value in spec.trainer_options.items() if name != "callbacks"}
    workers = spec.num_workers or 1
    try:
        scaling = ScalingConfig(
            num_workers=workers if isinstance(workers, int) else tuple(workers),
            use_gpu=spec.use_gpu,
            resources_per_worker=resource_demand(spec)[1] | (spec.resources_per_worker or {}),
            **{name: options.pop(name) for name in _SCALING_OPTIONS if name in options},
        )
    except ValueError as error:
        raise InputError(f"Ray refuses these workers: {error}") from None
    split = [name for name, options in spec.datasets.items() if options.get("split", True)]
    trainer = _trainer_class(spec)(
        lambda: run_on_worker(context, folder, run_script_on_worker if spec.script else run_function),
        **({"backend_config": ScriptConfig()} if spec.script else {}),
        scaling_config=scaling,
        datasets=datasets,
        **({"dataset_config": DataConfig(datasets_to_split=split)} if len(split) < len(datasets) else {}),
        run_config=RunConfig(
            name=f"xtrain-{context.run_id[:8]}-{context.trial or context.attempt}-{uuid.uuid4().hex[:4]}",
            storage_path=str(folder),
            failure_config=FailureConfig(max_failures=-1, max_preemption_failures=-1),
            logging_config=LoggingConfig(log_level="WARNING"),
            callbacks=callbacks,
        ),
    )
    backend = trainer.backend_config
    settings = [field.name for field in dataclasses.fields(backend)] if dataclasses.is_dataclass(backend) else []
    for name, value in options.items():
        if name not in settings:
            known = [*settings, *_SCALING_OPTIONS, "callbacks"]
            raise InputError(f"trainer_options has no setting {name!r}. {suggest(name, known)}")
        setattr(backend, name, value)
    return trainer


def load_callbacks(spec: Spec) -> list[Any]:
    """Each is the import path of a `UserCallback`, or of a class or function that makes one."""
    paths = spec.trainer_options.get("callbacks", [])
    callbacks = []
    for path in [paths] if isinstance(paths, str) else paths:
        found = load(import_path(path, "trainer_options['callbacks']"), "The callback")
        callbacks.append(found() if callable(found) else found)
        if not isinstance(callbacks[-1], UserCallback):
            raise InputError(f"The callback {path!r} must be a ray.train.UserCallback.")
    return callbacks


def _trainer_class(spec: Spec) -> Any:
    if spec.script:
        return DataParallelTrainer
    found = load(spec.trainer or DEFAULT_TRAINER, "trainer")
    if inspect.isclass(found) and found.__name__ == "DataParallelTrainer":
        return DataParallelTrainer  # its short import path still leads to the class of Ray Train V1
    if not inspect.isclass(found) or not issubclass(found, DataParallelTrainer):
        raise InputError(f"trainer {spec.trainer!r} must be a data-parallel trainer, such as {DEFAULT_TRAINER!r}.")
    return found
