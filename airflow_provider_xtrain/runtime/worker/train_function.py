"""Inside each Ray Train worker: the user's function, with `report` and `get_checkpoint` redirected to the session."""

import inspect
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from ...run.errors import InputError
from ...run.values import revive
from ..common import startup
from ..common.user_code import load, prepare_for_user_code
from ..coordinator.messages import RankInfo
from ..ray_compat.train_controller import replace_function_utils
from .context import AttemptContext
from .session import WorkerSession, current_session


class WorkerFailedError(Exception):
    """Carries the user's exception as bytes, since one that cannot be unpickled would hide the failure from Ray."""

    def __init__(self, headline: str, pickled: bytes = b"") -> None:
        super().__init__(headline)
        self.pickled = pickled

    @classmethod
    def wrap(cls, headline: str, error: BaseException) -> "WorkerFailedError":
        with suppress(Exception):
            return cls(headline, cloudpickle.dumps(error))
        return cls(headline)

    def unwrap(self) -> Exception:
        with suppress(Exception):
            return cloudpickle.loads(self.pickled)  # type: ignore[no-any-return]
        return self


def load_function(entrypoint: str) -> Callable[[dict[str, Any]], Any]:
    """As in Ray, the function may take the config or no argument."""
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


def run_on_worker(context: AttemptContext) -> None:
    prepare_for_user_code()
    train = ray.train.get_context()
    group_id = ray.util.get_current_placement_group().id.hex()
    rank_info = RankInfo(context.trial, group_id, train.get_world_rank(), train.get_world_size())
    session = WorkerSession(context, rank_info, ray.get_runtime_context().get_node_id())
    try:
        session.begin()
        replace_function_utils(lambda original: _TrainFnUtils(original, session))
        function = load_function(context.spec.entrypoint)
        startup.resume_gc()
        try:
            function(context.config)
        except SystemExit as error:
            if error.code:
                raise
        session.finish()
    except BaseException as error:
        raise WorkerFailedError.wrap(session.fail(error).headline(), error) from None
    finally:
        session.close()


def keep_artifacts() -> None:
    if session := current_session():
        session.keep_artifacts()


class _TrainFnUtils:
    """Replaces the object that `ray.train.report` and its siblings call. Other methods go on to Ray's own."""

    def __init__(self, original: Any, session: WorkerSession) -> None:
        self._original = original
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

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
            return self._session.report(metrics)
        if not isinstance(checkpoint, ray.train.Checkpoint):
            raise TypeError(f"checkpoint must be Checkpoint.from_directory(folder), not a {type(checkpoint).__name__}.")
        if checkpoint_upload_fn:
            checkpoint = checkpoint_upload_fn(checkpoint, checkpoint_dir_name or f"checkpoint_{uuid.uuid4().hex}")
        with checkpoint.as_directory() as folder:
            deletes = delete_local_checkpoint_after_upload and not os.getcwd().startswith(os.path.abspath(folder))
            self._session.report(metrics, folder, then_delete=bool(deletes))
        return None

    def get_checkpoint(self) -> Any:
        return ray.train.Checkpoint(latest) if (latest := self._session.latest()) else None

    def get_all_reported_checkpoints(self, **_: Any) -> list[Any]:
        from ray.train import ReportedCheckpoint, ReportedCheckpointStatus

        run_uri, status = self._session.context.run_uri, ReportedCheckpointStatus.COMMITTED
        return [
            ReportedCheckpoint(ray.train.Checkpoint(f"{run_uri}/{one.path}"), revive(one.metrics), status)
            for one in self._session.kept()
        ]

    def get_dataset_shard(self, dataset_info: Any) -> Any:
        known = list(self._session.context.spec.datasets)
        if dataset_info.dataset_name not in known:
            raise KeyError(f"There is no dataset {dataset_info.dataset_name!r}. The task's `datasets` has {known}.")
        return self._original.get_dataset_shard(dataset_info)
