"""Inside each Ray Train worker: the user's function, with `report` and `get_checkpoint` led to the journal."""

from __future__ import annotations

import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import ray
import ray.train

from ...run.errors import InputError
from ...run.values import revive
from ..common import startup
from ..common.user_code import load, prepare_for_user_code
from ..coordinator.group import RankInfo
from ..ray_compat.train_controller import replace_function_utils
from .context import AttemptContext
from .session import WorkerSession, current


class WorkerFailedError(Exception):
    """Stands in for the user's exception, which might not survive pickling. The ledger has the real one."""


def load_function(entrypoint: str) -> Callable[[dict[str, Any]], Any]:
    """As in Ray, it may take the config or nothing."""
    function = load(entrypoint, "entrypoint")
    if inspect.isclass(function) or not callable(function):
        raise InputError(f"entrypoint {entrypoint!r} must be a function. A Trainable class runs without num_workers.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(f"entrypoint {entrypoint!r} must be a plain function, with no `async` or `yield`.")
    signature = inspect.signature(function)
    if not signature.parameters:
        return lambda _: function()
    try:
        signature.bind({})
    except TypeError:
        raise InputError(f"entrypoint {entrypoint!r} takes {signature}. It must take one config, or nothing.") from None
    return function  # type: ignore[no-any-return]


def work(brief: AttemptContext) -> None:
    prepare_for_user_code()
    context = ray.train.get_context()
    token = ray.util.get_current_placement_group().id.hex()
    seat = RankInfo(brief.trial, token, context.get_world_rank(), context.get_world_size())
    reporter = WorkerSession(brief, seat, ray.get_runtime_context().get_node_id())
    try:
        reporter.begin()
        replace_function_utils(lambda rays_own: _Journalled(rays_own, reporter))
        function = load_function(brief.spec.entrypoint)
        startup.resume_gc()
        try:
            function(brief.config)
        except SystemExit as error:
            if error.code:
                raise
        reporter.finish()
    except BaseException as error:
        raise WorkerFailedError(reporter.fail(error).headline()) from None
    finally:
        reporter.close()


def keep_artifacts() -> None:
    if reporter := current():
        reporter.keep_artifacts()


class _Journalled:
    """What `ray.train`'s functions call. All that is not about checkpoints stays Ray's."""

    def __init__(self, rays_own: Any, reporter: WorkerSession) -> None:
        self._rays_own = rays_own
        self._reporter = reporter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rays_own, name)

    def report(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Any = None,
        checkpoint_dir_name: str | None = None,
        delete_local_checkpoint_after_upload: bool | None = None,
        checkpoint_upload_fn: Callable[[Any, str], Any] | None = None,
        validation: Any = False,
        **_: Any,
    ) -> None:
        if validation:
            raise InputError(
                "report(validation=...) is not supported. Validate in a task after XTrainCheckpointSensor."
            )
        if checkpoint is None:
            return self._reporter.report(metrics)
        if not isinstance(checkpoint, ray.train.Checkpoint):
            raise TypeError(f"checkpoint must be Checkpoint.from_directory(folder), not a {type(checkpoint).__name__}.")
        if checkpoint_upload_fn:
            checkpoint = checkpoint_upload_fn(checkpoint, checkpoint_dir_name or f"checkpoint_{uuid.uuid4().hex}")
        with checkpoint.as_directory() as folder:
            deletes = delete_local_checkpoint_after_upload and not os.getcwd().startswith(os.path.abspath(folder))
            self._reporter.report(metrics, folder, then_delete=bool(deletes))
        return None

    def get_checkpoint(self) -> Any:
        return ray.train.Checkpoint(latest) if (latest := self._reporter.latest()) else None

    def get_all_reported_checkpoints(self, **_: Any) -> list[Any]:
        from ray.train import ReportedCheckpoint, ReportedCheckpointStatus

        run_uri, status = self._reporter.brief.run_uri, ReportedCheckpointStatus.COMMITTED
        return [
            ReportedCheckpoint(ray.train.Checkpoint(f"{run_uri}/{one.path}"), revive(one.metrics), status)
            for one in self._reporter.kept()
        ]

    def get_dataset_shard(self, dataset_info: Any) -> Any:
        known = list(self._reporter.brief.spec.datasets)
        if dataset_info.dataset_name not in known:
            raise KeyError(f"There is no dataset {dataset_info.dataset_name!r}. The task's `datasets` has {known}.")
        return self._rays_own.get_dataset_shard(dataset_info)
