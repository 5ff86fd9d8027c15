"""Inside each Ray Train worker: the user's function, with `report` and `get_checkpoint` redirected to the session."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from ...run.errors import InputError
from ...run.values import revive
from ..common import startup
from ..common.scratch import Scratch
from ..common.user_code import load_function, prepare_for_user_code
from ..coordinator.messages import RankInfo
from ..ray_compat.train import replace_function_utils
from .context import AttemptContext
from .ray_checkpoints import CheckpointReporter, latest_checkpoint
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


def run_on_worker(context: AttemptContext, storage: Path) -> None:
    """`storage` is the scratch folder that Ray was given as its `storage_path`."""
    prepare_for_user_code()
    train = ray.train.get_context()
    group_id = ray.util.get_current_placement_group().id.hex()
    rank_info = RankInfo(context.trial, group_id, train.get_world_rank(), train.get_world_size())
    session = WorkerSession(context, rank_info, ray.get_runtime_context().get_node_id())
    held_storage, reporter = Scratch(storage.name, storage.parent), CheckpointReporter(session, storage)
    try:
        _forget_earlier_workers(storage, train.get_experiment_name(), group_id)
        session.begin()
        replace_function_utils(lambda original: _TrainFnUtils(original, session, reporter))
        function = load_function(context.spec.entrypoint, "entrypoint")
        startup.resume_gc()
        session.stopwatch.count_the_rest_as("starting")
        try:
            function(context.config)
        except SystemExit as error:
            if error.code:
                raise
        session.finish()
        reporter.delete_earlier()
    except BaseException as error:
        raise WorkerFailedError.wrap(session.fail(error).headline(), error) from None
    finally:
        held_storage.close()
        session.close()


def _forget_earlier_workers(storage: Path, experiment: str, group_id: str) -> None:
    """Ray gives restarted workers the same working folder and storage, with all that the failed ones left there."""
    if Path.cwd().name == experiment:
        os.makedirs(group_id, exist_ok=True)
        os.chdir(group_id)
    for path in (storage / experiment).glob("[!.]*"):  # no rank runs the user's code before all have joined
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


def keep_artifacts() -> None:
    if session := current_session():
        session.keep_artifacts()


class _TrainFnUtils:
    """Replaces the object that `ray.train.report` and its siblings call. Other methods go on to Ray's own."""

    def __init__(self, original: Any, session: WorkerSession, reporter: CheckpointReporter) -> None:
        self._original = original
        self._reporter = reporter
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def report(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Any = None,
        checkpoint_dir_name: str | None = None,
        checkpoint_upload_mode: Any = None,
        delete_local_checkpoint_after_upload: bool | None = None,
        checkpoint_upload_fn: Callable[[Any, str], Any] | None = None,
        validation: Any = False,
        **_: Any,
    ) -> None:
        if validation:
            raise InputError(
                "report(validation=...) is not supported. Validate in a task after XTrainCheckpointSensor."
            )
        if checkpoint is not None and not isinstance(checkpoint, ray.train.Checkpoint):
            raise TypeError(f"checkpoint must be Checkpoint.from_directory(folder), not a {type(checkpoint).__name__}.")
        self._reporter.report(
            metrics,
            checkpoint,
            checkpoint_dir_name,
            then_delete=bool(delete_local_checkpoint_after_upload),
            upload=checkpoint_upload_fn,
            is_async=checkpoint_upload_mode == ray.train.CheckpointUploadMode.ASYNC,
        )

    def get_checkpoint(self) -> Any:
        return latest_checkpoint(self._session, ray.train.Checkpoint)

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
