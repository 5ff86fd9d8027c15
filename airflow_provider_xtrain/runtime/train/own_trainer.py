"""A trainer that the user's code has built: its settings as a spec's, and what its `fit()` returns or raises."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray
import ray.train

from ...checkpoint.ref import CheckpointRef
from ...checkpoint.retention import ranked
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome
from ...run.journal.entries import Checkpoint
from ...run.values import Json, revive
from ..ray_compat.train import with_one_config
from ..worker.context import AttemptContext
from ..worker.ray_checkpoints import stored_checkpoint
from ..worker.train_function import run_function
from .run import fit
from .workers import Workers


def overrides_of_trainer(trainer: Any, spec: Spec) -> Json:
    """The fields of the task's spec that the trainer's own configuration replaces."""
    scaling = trainer.scaling_config
    checkpoints = trainer.run_config.checkpoint_config
    overrides = {
        "num_workers": list(scaling.num_workers) if scaling.elasticity_enabled else scaling.num_workers,
        "use_gpu": scaling.use_gpu,
        "resources_per_worker": scaling.resources_per_worker,
        "max_failures": trainer.run_config.failure_config.max_failures or spec.max_failures,
        **retention_of(checkpoints, spec),
    }
    if spec.metric is None and checkpoints.checkpoint_score_attribute:
        overrides["metric"] = checkpoints.checkpoint_score_attribute
        overrides["metric_mode"] = checkpoints.checkpoint_score_order
    return overrides


def retention_of(config: Any, spec: Spec) -> Json:
    """The fields of a spec that keep what Ray keeps for this `CheckpointConfig`."""
    attribute = config.checkpoint_score_attribute
    if config.num_to_keep is None:
        count = spec.keep_checkpoints or sys.maxsize
    elif attribute:
        count = config.num_to_keep + 1  # Ray keeps the newest besides the best ones
    else:
        count = config.num_to_keep
    mode = config.checkpoint_score_order
    return {"keep_checkpoints": count, "retention_metric": attribute or "", "retention_mode": mode}


def fit_own_trainer(context: AttemptContext, trainer: Any, cancel_file: Path | None = None) -> Workers:
    # Each worker unpickles the function inside its session, so that a failed import is reported as the user's error.
    stored = ray.put((with_one_config(trainer.train_loop_per_worker), trainer.train_loop_config))
    work = partial(run_function, lambda: ray.get(stored))
    return fit(replace(context, has_own_trainer=True), trainer, work, cancel_file)


def best_checkpoints(kept: Sequence[Checkpoint], config: Any) -> list[Checkpoint]:
    """The checkpoints that Ray would list for this `CheckpointConfig`, in its order: the best or newest is last."""
    listed = list(kept)
    if config.checkpoint_score_attribute:
        by_score = Spec("", metric=config.checkpoint_score_attribute, metric_mode=config.checkpoint_score_order)
        best_first = ranked(kept, by_score)
        scored = {checkpoint.path for checkpoint in best_first}
        listed = [checkpoint for checkpoint in kept if checkpoint.path not in scored] + best_first[::-1]
    if config.num_to_keep:
        return listed[-config.num_to_keep :]
    return listed


def ray_checkpoint(kind: type, run_uri: str, checkpoint: Checkpoint) -> Any:
    ref = CheckpointRef(f"{run_uri}/{checkpoint.path}", checkpoint.files, checkpoint.folders)
    return stored_checkpoint(kind, ref)


def ray_result(trainer: Any, run_uri: str, kept: Sequence[Checkpoint], return_value: Any, folder: Path) -> Any:
    """Builds what Ray's `fit()` returns. `folder` becomes the result's `path`."""
    import pandas

    checkpoints = {checkpoint.path: ray_checkpoint(ray.train.Checkpoint, run_uri, checkpoint) for checkpoint in kept}
    listed = best_checkpoints(kept, trainer.run_config.checkpoint_config)
    folder.mkdir(parents=True, exist_ok=True)
    result = ray.train.Result(
        metrics=None, checkpoint=None, error=None, path=str(folder), _storage_filesystem=pyarrow.fs.LocalFileSystem()
    )
    result.return_value = return_value
    result.best_checkpoints = [(checkpoints[checkpoint.path], revive(checkpoint.metrics)) for checkpoint in listed]
    if kept:
        result.checkpoint = checkpoints[kept[-1].path]
        result.metrics = revive(kept[-1].metrics)
        result.metrics_dataframe = pandas.DataFrame([metrics for _, metrics in result.best_checkpoints])
    return result


def ray_error(outcome: Outcome, errors: dict[int, Exception]) -> Exception:
    """What Ray's `fit()` raises when its workers have failed."""
    return ray.train.WorkerGroupError(f"{outcome.summary()}\n{outcome.detail}", errors)  # type: ignore[no-any-return]
