"""The sensors' arguments and modes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG, BaseSensorOperator, Context, PokeReturnValue

from ..deferring import default_deferrable
from ..run.arguments import checks
from ..run.arguments.location import clean_uri, task_uri
from ..run.arguments.metric_names import ask_for_mode, usual_mode
from ..run.errors import InputError, suggest
from ..run.values import Json
from ..templating import Templated, TypedTemplates, is_settled

if TYPE_CHECKING:
    from .lookout import RunPoller

_CONDITIONS: dict[str, checks.Check] = {
    "min_step": checks.optional(checks.whole(0)),
    "metric": checks.optional(checks.text),
    "metric_mode": checks.optional(checks.one_of("min", "max")),
    "threshold": checks.optional(checks.number),
}


class XTrainRunSensor(TypedTemplates, BaseSensorOperator):
    """Wait for a run to finish, and return its result. A run that is between retries has not failed.

    Name the run by `run_uri`, or by `external_task_id`. Then `external_dag_id` and `external_run_id` default to this
    task's own, and `storage` to the one in Airflow's configuration.
    """

    template_fields: Sequence[str] = (
        "run_uri",
        "storage",
        "external_dag_id",
        "external_run_id",
        "external_task_id",
        "external_map_index",
        "aws_conn_id",
    )
    _poller: RunPoller | None = None

    def __init__(
        self,
        *,
        run_uri: Templated | None = None,
        storage: os.PathLike[str] | Templated | None = None,
        external_dag_id: Templated | None = None,
        external_run_id: Templated | None = None,
        external_task_id: Templated | None = None,
        external_map_index: int | Templated = -1,
        aws_conn_id: Templated | None = None,
        deferrable: bool | None = None,
        poke_interval: timedelta | float = 10,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(poke_interval=poke_interval, multiple_outputs=multiple_outputs, **kwargs)
        if (run_uri is None) == (external_task_id is None):
            raise InputError(f"Task {self.task_id!r}: name the run by one of run_uri and external_task_id.")
        self.run_uri = run_uri
        self.storage = str(storage) if isinstance(storage, os.PathLike) else storage
        self.external_dag_id = external_dag_id
        self.external_run_id = external_run_id
        self.external_task_id = external_task_id
        self.external_map_index = external_map_index
        self.aws_conn_id = aws_conn_id
        if deferrable is None:
            deferrable = default_deferrable(if_unset=False)
        self.deferrable = deferrable
        for name in ("run_uri", "storage"):
            if getattr(self, name) is not None and is_settled(getattr(self, name)):
                clean_uri(getattr(self, name), name)

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        from .lookout import XTrainSensorTrigger

        try:
            trigger = XTrainSensorTrigger(self._query(context), self.poke_interval)
        except InputError as error:
            self.log.debug("The sensor cannot defer, so it pokes here: %s", error)
            return super().execute(context)  # so that soft_fail and never_fail apply
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))

    def execute_complete(self, context: Context, event: Json) -> Any:
        """If the trigger failed, poke here. That raises the same error, or works if only the triggerer was at fault."""
        return event.get("found") or super().execute(context)

    def poke(self, context: Context) -> PokeReturnValue:
        from .lookout import RunPoller

        try:
            self._poller = self._poller or RunPoller(self._query(context))
            found = self._poller.poll()
        except InputError as error:
            raise AirflowFailException(str(error)) from None
        if found:
            self.log.info("Found %s", found.get("checkpoint") or self._poller.uri)
        else:
            self.log.info("Still waiting for %s", self._poller.uri)
        return PokeReturnValue(found is not None, found)

    def _query(self, context: Context) -> Json:
        from ..hooks import choose_storage
        from ..launch.clusters.local_ray import ray_is_installed

        self._require_upstream_values()
        query = {"aws_conn_id": self.aws_conn_id, "wanted": self._wanted()}
        if self.external_task_id is None:
            return {**query, "uri": clean_uri(self.run_uri, "run_uri"), "task": None}
        dag_id = checks.text(self.external_dag_id or context["ti"].dag_id, "external_dag_id")
        run_id = str(self.external_run_id or context["ti"].run_id)
        task_id = checks.text(self.external_task_id, "external_task_id")
        map_index = checks.whole(-1)(self.external_map_index, "external_map_index")
        dag = self.get_dag()
        if dag and dag_id == context["ti"].dag_id:
            _check_task(dag, task_id, map_index)
        task = dag_id, run_id, task_id, map_index
        storage = choose_storage(str(self.storage or ""), embedded=ray_is_installed())
        return {**query, "uri": task_uri(storage, *task), "task": list(task)}

    def _wanted(self) -> Json | None:
        return None


class XTrainCheckpointSensor(XTrainRunSensor):
    """Wait for a committed checkpoint while training goes on. What it hands out is pinned: retention leaves it alone.

    Returns `checkpoint`, `step`, `metrics`, `trial_id` and `run_uri`.
    """

    template_fields: Sequence[str] = (*XTrainRunSensor.template_fields, *_CONDITIONS)

    def __init__(
        self,
        *,
        min_step: int | Templated | None = None,
        metric: Templated | None = None,
        metric_mode: Templated | None = None,
        threshold: float | Templated | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.min_step = min_step
        self.metric = metric
        self.metric_mode = metric_mode
        self.threshold = threshold
        if is_settled([min_step, metric, metric_mode, threshold]):
            self._checked_conditions()

    def _wanted(self) -> Json:
        """A missing mode is refused only here, so that the DAG of a sensor that is already deferred still loads."""
        wanted = self._checked_conditions()
        mode = wanted["metric_mode"] or usual_mode(wanted["metric"] or "loss")
        if mode is None:
            raise InputError(ask_for_mode(wanted["metric"]))
        return wanted | {"metric_mode": mode}

    def _checked_conditions(self) -> Json:
        wanted = {name: clean(getattr(self, name), name) for name, clean in _CONDITIONS.items()}
        if wanted["threshold"] is not None and wanted["metric"] is None:
            raise InputError("threshold needs the `metric` that it applies to.")
        return wanted


def _check_task(dag: DAG, task_id: str, map_index: int) -> None:
    """Fail now if the DAG has no such task instance, instead of waiting until the sensor's timeout."""
    if task_id not in dag.task_dict:
        raise InputError(f"The DAG {dag.dag_id!r} has no task {task_id!r}. {suggest(task_id, dag.task_dict)}")
    task = dag.task_dict[task_id]
    if map_index < 0 and (task.is_mapped or task.get_closest_mapped_task_group()):
        raise InputError(f"The task {task_id!r} is mapped, and each index is a run of its own. Set external_map_index.")
