"""Builds one of Ray's trainers from a spec."""

import dataclasses
import inspect
import uuid
from typing import Any

from ray.train import DataConfig, RunConfig, ScalingConfig, UserCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ...run.arguments.checks import import_path
from ...run.arguments.resources import resource_demand
from ...run.arguments.spec import Spec
from ...run.errors import InputError, suggest
from ..common.user_code import load
from ..worker.context import AttemptContext
from ..worker.train_function import Work, run_entrypoint
from .script import ScriptConfig, run_script_on_worker

DEFAULT_TRAINER = "ray.train.torch:TorchTrainer"
_SCALING_OPTIONS = ("placement_strategy", "accelerator_type", "label_selector", "elastic_resize_monitor_interval_s")


def work_of(spec: Spec) -> Work:
    return run_script_on_worker if spec.script else run_entrypoint


def build_trainer(context: AttemptContext, datasets: dict[str, Any]) -> Any:
    """Builds a trainer without a function. `Workers` gives it one."""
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
    split = [name for name, dataset in spec.datasets.items() if dataset.get("split", True)]
    arguments: dict[str, Any] = {}
    if spec.script:
        arguments["backend_config"] = ScriptConfig()
    if len(split) < len(datasets):
        arguments["dataset_config"] = DataConfig(datasets_to_split=split)
    name = f"xtrain-{context.run_id[:8]}-{context.trial or context.attempt}-{uuid.uuid4().hex[:4]}"
    run_config = RunConfig(name=name, callbacks=_load_callbacks(spec))
    trainer = _trainer_class(spec)(None, scaling_config=scaling, datasets=datasets, run_config=run_config, **arguments)
    backend = trainer.backend_config
    backend_fields = dataclasses.fields(backend) if dataclasses.is_dataclass(backend) else ()
    settings = [field.name for field in backend_fields]
    for name, value in options.items():
        if name not in settings:
            known = [*settings, *_SCALING_OPTIONS, "callbacks"]
            raise InputError(f"trainer_options has no setting {name!r}. {suggest(name, known)}")
        setattr(backend, name, value)
    return trainer


def _load_callbacks(spec: Spec) -> list[Any]:
    """A callback is given as the import path of a `UserCallback`, or of a class or function that makes one."""
    paths = spec.trainer_options.get("callbacks", [])
    if isinstance(paths, str):
        paths = [paths]
    callbacks = []
    for path in paths:
        found = load(import_path(path, "trainer_options['callbacks']"), "The callback")
        callback = found() if callable(found) else found
        if not isinstance(callback, UserCallback):
            raise InputError(f"The callback {path!r} must be a ray.train.UserCallback.")
        callbacks.append(callback)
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
