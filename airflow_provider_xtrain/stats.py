"""Sends a task's metrics through Airflow's own client, to StatsD, Datadog or OpenTelemetry."""

from __future__ import annotations

import re
from typing import Any

from airflow.providers.common.compat.sdk import Stats, conf

from .run.failures.causes import Cause


class TaskStats:
    """The metrics of one task instance."""

    def __init__(self, dag_id: str, task_id: str, map_index: int | None) -> None:
        self._tags = {"dag_id": dag_id, "task_id": task_id}
        if map_index is not None and map_index >= 0:
            self._tags["map_index"] = str(map_index)

    @classmethod
    def of(cls, task_instance: Any) -> TaskStats | None:
        """A task instance's metrics. There are none if Airflow's are off, or in a trigger under `dag.test()`."""
        is_on = any(map(_is_set, ("statsd_on", "statsd_datadog_enabled", "otel_on")))
        if not is_on or task_instance is None:
            return None
        return cls(task_instance.dag_id, task_instance.task_id, task_instance.map_index)

    def count(self, name: str, cause: Cause) -> None:
        stat, tags = _as_sent(name, {**self._tags, "cause": cause})
        Stats.incr(stat, tags=tags)

    def gauge(self, name: str, value: float) -> None:
        stat, tags = _as_sent(name, self._tags)
        Stats.gauge(stat, value, tags=tags)


def _as_sent(name: str, tags: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The metric's full name and its tags, in the form that the configured back end keeps."""
    stat = f"xtrain.{name}"
    if _is_set("statsd_datadog_enabled") or not _is_set("statsd_on"):
        return stat, tags
    # Airflow's StatsD client drops a metric that has any other character in its name or its tags.
    tags = {key: re.sub(r"[^A-Za-z0-9_.-]", "_", value) for key, value in tags.items()}
    if _is_set("statsd_influxdb_enabled"):
        return stat, tags
    # Plain StatsD has no tags, so they become parts of the name. Airflow too writes a dot in an id as "__".
    parts = [value.replace(".", "__") for value in tags.values()]
    return ".".join([stat, *parts]), {}


def _is_set(option: str) -> bool:
    return bool(conf.getboolean("metrics", option, fallback=False))
