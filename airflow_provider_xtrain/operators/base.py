"""What both operators take. docs/reference.md describes each argument."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from ..links import RayJobLink
from ..run.arguments import CHECKS, check_arguments
from ..run.errors import InputError
from ..templating import Late, TypedTemplates, is_settled

if TYPE_CHECKING:
    from airflow.sdk import Context

    from ..launch.bundle import Package
    from ..run.spec import Spec
    from ..run.values import Json
    from .execution import Execution

Seconds = timedelta | float | Late


class TrainingOperator(TypedTemplates):
    """A run on a Ray cluster that goes on from its checkpoints whenever the task is tried again."""

    template_fields: Sequence[str] = (
        "entrypoint",
        "code_dir",
        "config",
        "num_workers",
        "use_gpu",
        "resources_per_worker",
        "storage",
        "ray_conn_id",
        "ray_address",
        "aws_conn_id",
        "runtime_env",
        "metric",
        "metric_mode",
        "keep_checkpoints",
        "resume_from_checkpoint",
        "datasets",
        "max_failures",
        "on_change",
        "may_change",
        "schedule_timeout",
        "stall_timeout",
        "orphan_timeout",
        "trainer",
        "trainer_options",
    )
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("config", "runtime_env", "datasets", "search_space"), "json"
    )
    operator_extra_links = (RayJobLink(),)
    ui_color = "#d7ecfb"

    _execution: Execution | None = None
    _job_page = ""

    def __init__(
        self,
        *,
        entrypoint: Late,
        code_dir: os.PathLike[str] | Late | None = None,
        config: Mapping[str, Any] | Late | None = None,
        num_workers: int | tuple[int, int] | Late | None = None,
        use_gpu: bool | Late = False,
        resources_per_worker: Mapping[str, Any] | Late | None = None,
        storage: os.PathLike[str] | Late | None = None,
        ray_conn_id: Late = "xtrain_default",
        ray_address: Late | None = None,
        aws_conn_id: Late | None = None,
        runtime_env: Mapping[str, Any] | Late | None = None,
        metric: Late | None = None,
        metric_mode: Late = "min",
        keep_checkpoints: int | Late | None = None,
        keep_artifacts: bool = False,
        resume_from_checkpoint: Mapping[str, Any] | Late | None = None,
        datasets: Mapping[str, Any] | Late | None = None,
        max_failures: int | Late | None = None,
        on_change: Late = "fail",
        may_change: Sequence[str] = (),
        schedule_timeout: Seconds | None = 3600,
        stall_timeout: Seconds | None = None,
        orphan_timeout: Seconds | None = 6 * 3600,
        trainer: Late | None = None,
        trainer_options: Mapping[str, Any] | Late | None = None,
        background_upload: bool = True,
        forward_credentials: bool = False,
        deferrable: bool = True,
        poll_interval: timedelta | float | None = None,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        self.entrypoint = entrypoint
        self.code_dir = os.fspath(code_dir) if isinstance(code_dir, os.PathLike) else code_dir
        self.config = config
        self.num_workers = num_workers
        self.use_gpu = use_gpu
        self.resources_per_worker = resources_per_worker
        self.storage = str(storage) if isinstance(storage, os.PathLike) else storage
        self.ray_conn_id = ray_conn_id
        self.ray_address = ray_address
        self.aws_conn_id = aws_conn_id
        self.runtime_env = runtime_env
        self.metric = metric
        self.metric_mode = metric_mode
        self.keep_checkpoints = keep_checkpoints
        self.keep_artifacts = keep_artifacts
        self.resume_from_checkpoint = resume_from_checkpoint
        self.datasets = datasets
        self.max_failures = max_failures
        self.on_change = on_change
        self.may_change = may_change
        self.schedule_timeout = schedule_timeout
        self.stall_timeout = stall_timeout
        self.orphan_timeout = orphan_timeout
        self.trainer = trainer
        self.trainer_options = trainer_options
        self.background_upload = background_upload
        self.forward_credentials = forward_credentials
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self._check_settled(self._given(TrainingOperator.template_fields, CHECKS), check_arguments)

    def execute(self, context: Context) -> Json:
        from .execution import Execution

        self._execution = Execution(self, context)
        return self._execution.start()

    def execute_complete(self, context: Context, event: Json) -> Json:
        from .execution import Execution

        self._execution = Execution(self, context)
        return self._execution.resume(event)

    def on_kill(self) -> None:
        if self._execution:
            self._execution.on_kill()

    def _arguments(self) -> Json:
        """Every argument, rendered and clean."""
        self._require_upstream_values()
        return check_arguments(self._given(TrainingOperator.template_fields, CHECKS))

    def _spec(self, arguments: Json) -> Spec:
        raise NotImplementedError

    def _module(self) -> Package | None:
        """Code to ship besides `code_dir`."""
        return None

    def _given(self, *groups: Sequence[str] | Mapping[str, Any]) -> Json:
        return {name: getattr(self, name) for names in groups for name in names}

    def _check_settled(self, given: Json, check: Any) -> None:
        """Fail when the DAG is parsed, for all that is known by then."""
        try:
            check({name: value for name, value in given.items() if is_settled(value)})
        except InputError as error:
            raise InputError(f"Task {self.task_id!r}: {error}") from None
