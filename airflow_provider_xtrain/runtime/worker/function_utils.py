"""Redirects `ray.train.report()` and its siblings to the worker's session."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray.train

from ...run.arguments.spec import Spec
from ...run.errors import InputError
from ...run.values import revive
from ..ray_compat.fit_calls import replacing_trainer_fit, replacing_tune_run
from .ray_checkpoints import CheckpointReporter, latest_checkpoint
from .session import WorkerSession


class SessionFunctionUtils:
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
        if dataset_info.dataset_name not in known and not self._session.context.has_own_trainer:
            raise KeyError(f"There is no dataset {dataset_info.dataset_name!r}. The task's `datasets` has {known}.")
        return self._original.get_dataset_shard(dataset_info)


@contextmanager
def refusing_fit(spec: Spec) -> Iterator[None]:
    """A training that the user's code starts from inside a worker would be outside the journal."""

    def refuse(*_: Any, **__: Any) -> None:
        program = spec.script or spec.entrypoint.partition(":")[0].replace(".", "/") + ".py"
        raise InputError(
            f"{spec.program} calls fit() on a Ray trainer or Tuner of its own. Inside a worker, a retry could not "
            f"resume that. Run the program as it is with ray_script={program!r}."
        )

    with replacing_trainer_fit(refuse), replacing_tune_run(refuse):
        yield
