"""What both operators share. run/arguments/spec.py declares their arguments, and docs/reference.md explains them."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import Context

from ..deferring import default_deferrable
from ..links import RayJobLink
from ..run.arguments.checks import AUTO
from ..run.arguments.parsing import COMMON_ARGUMENTS, check_arguments, spec_of, templated
from ..run.errors import InputError
from ..run.values import Json
from ..templating import Templated, TypedTemplates, is_settled

if TYPE_CHECKING:
    from ..launch.bundle import Package
    from .execution import Execution

Seconds = timedelta | float | Templated


class TrainingOperator(TypedTemplates):
    """A run on a Ray cluster that goes on from its checkpoints whenever the task is tried again."""

    template_fields: Sequence[str] = templated(COMMON_ARGUMENTS)
    template_fields_renderers: ClassVar[dict[str, str]] = dict.fromkeys(
        ("config", "runtime_env", "datasets", "search_space", "kuberay"), "json"
    )
    operator_extra_links = (RayJobLink(),)
    ui_color = "#d7ecfb"

    _argument_names: tuple[str, ...] = ()
    _execution: Execution | None = None

    def __init__(
        self,
        *,
        # The six to start with
        entrypoint: Templated | None = None,
        code_dir: os.PathLike[str] | Templated | None = None,
        config: Mapping[str, Any] | Templated | None = None,
        num_workers: int | tuple[int, int] | Templated | None = None,
        use_gpu: bool | Templated = False,
        metric: Templated | None = None,
        # Scripts and Ray programs
        script: os.PathLike[str] | Templated | None = None,
        ray_script: os.PathLike[str] | Templated | None = None,
        args: Sequence[Any] | Templated = (),
        resume_args: Sequence[Any] | Templated = (),
        warm_start_args: Sequence[Any] | Templated = (),
        checkpoint_glob: Templated | None = None,
        checkpoint_marker: Templated | None = None,
        exclude: Sequence[str] | Templated = (),
        metric_patterns: Mapping[str, str] | Templated | None = None,
        # Data and secrets
        inputs: Mapping[str, Any] | Templated | None = None,
        datasets: Mapping[str, Any] | Templated | None = None,
        resume_from_checkpoint: Mapping[str, Any] | Templated | None = None,
        secret_env: Mapping[str, Any] | Templated | None = None,
        # Cluster and storage
        storage: os.PathLike[str] | Templated | None = None,
        aws_conn_id: Templated | None = None,
        forward_credentials: bool = False,
        ray_conn_id: Templated = "xtrain_default",
        ray_address: Templated | None = None,
        kuberay: Mapping[str, Any] | os.PathLike[str] | Templated | None = None,
        kubernetes_conn_id: Templated = "kubernetes_default",
        resources_per_worker: Mapping[str, Any] | Templated | None = None,
        entrypoint_resources: Mapping[str, Any] | Templated | None = None,
        runtime_env: Mapping[str, Any] | Templated | None = None,
        trainer: Templated | None = None,
        trainer_options: Mapping[str, Any] | Templated | None = None,
        # What is kept
        metric_mode: Templated | None = None,
        keep_checkpoints: int | Templated | None = None,
        keep_every_steps: int | Templated | None = None,
        keep_runs: int | Templated | None = None,
        keep_artifacts: bool | None = None,
        background_upload: bool = True,
        # Failures and changes
        max_failures: int | Templated | None = None,
        max_errored_trials: int | Templated = 0,
        on_nan: Templated = "fail_at_end",
        on_change: Templated = "fail",
        may_change: Sequence[str] = (),
        on_finished: Templated = "restart",
        # Time limits
        max_train_time: Seconds | None = None,
        schedule_timeout: Seconds | None = 3600,
        stall_timeout: Seconds | None = AUTO,
        orphan_timeout: Seconds | None = AUTO,
        stop_timeout: Seconds | None = None,
        # Airflow
        deferrable: bool | None = None,
        poll_interval: timedelta | float | None = None,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        if deferrable is None:
            deferrable = default_deferrable(if_unset=True)
        self._set_arguments(COMMON_ARGUMENTS, locals())

    def execute(self, context: Context) -> Json:
        return self._new_execution(context).start()

    def execute_complete(self, context: Context, event: Json) -> Json:
        return self._new_execution(context).resume(event)

    def get_openlineage_facets_on_start(self) -> Any:
        from .lineage import lineage_of

        return lineage_of(spec_of(self._arguments()), None)

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        from .lineage import lineage_of

        run = self._execution.run if self._execution else None
        return lineage_of(spec_of(self._arguments()), run)

    def on_kill(self) -> None:
        if self._execution:
            self._execution.on_kill()

    @property
    def _job_page(self) -> str:
        """The address that `RayJobLink` shows."""
        return self._execution.job_page if self._execution else ""

    def _new_execution(self, context: Context) -> Execution:
        from .execution import Execution

        self._execution = Execution(self, context, self._arguments, self._module)
        return self._execution

    def _set_arguments(self, names: Collection[str], values: Mapping[str, Any]) -> None:
        """Make each an attribute, where Airflow renders it. Fail now for bad values that need no rendering."""
        for name in names:
            setattr(self, name, _path_as_text(values[name]))
        self._argument_names += tuple(names)
        given = {name: getattr(self, name) for name in self._argument_names}
        settled = {name: value for name, value in given.items() if is_settled(value)}
        try:
            check_arguments(settled)
        except InputError as error:
            raise InputError(f"Task {self.task_id!r}: {error}") from None

    def _arguments(self) -> Json:
        """Every argument, rendered and checked."""
        self._require_upstream_values()
        return check_arguments({name: getattr(self, name) for name in self._argument_names})

    def _module(self) -> Package | None:
        """Code to ship besides `code_dir`."""
        return None


def _path_as_text(value: Any) -> Any:
    """Airflow renders and serializes text. Any value that is not a path is returned as it is."""
    if not isinstance(value, os.PathLike):
        return value
    if "://" in str(value):  # an ObjectStoragePath
        return str(value)
    return os.fspath(value)
