"""What a mapped task instance was mapped over. Only digests are stored, as the values may hold secrets."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from airflow.sdk import BaseOperator, Context

from ..run.arguments.parsing import COMMON_ARGUMENTS, SWEEP_ARGUMENTS
from ..run.values import Json, digest, flatten

log = logging.getLogger(__name__)

_AFFECTS_TRAINING = {"params", *COMMON_ARGUMENTS, *SWEEP_ARGUMENTS} - {"on_change", "may_change", "on_finished"}


def mapped_digests(operator: BaseOperator, context: Context) -> dict[str, str]:
    """A digest of each mapped value, by a name such as `runtime_env.env_vars.REGION`. Empty for a plain task."""
    values = flatten(_mapped_values(operator, context), ".")
    return {name: _short_digest(value) for name, value in values.items()}


def item_name_digest(operator: BaseOperator, context: Context) -> str:
    """A digest of the name that `map_index_template` gives the task instance. Empty if it has none."""
    if not operator.map_index_template:
        return ""
    try:
        return _short_digest(operator.render_template(operator.map_index_template, context))
    except jinja2.TemplateError as error:
        log.debug("map_index_template cannot be rendered before the task has run: %s", error)
        return ""


def _mapped_values(operator: BaseOperator, context: Context) -> Json:
    dag = operator.get_dag()
    map_index = context["ti"].map_index
    if dag is None or map_index is None or map_index < 0:
        return {}
    declared: Any = dag.task_dict[operator.task_id]
    if hasattr(declared, "op_kwargs_expand_input"):
        return {"config": _resolve(declared.op_kwargs_expand_input, context)}
    if hasattr(declared, "expand_input"):
        arguments = _resolve(declared.expand_input, context)
        return {name: value for name, value in arguments.items() if name in _AFFECTS_TRAINING}
    group = declared.get_closest_mapped_task_group()
    if group is None:
        return {}
    return {"task_group": _resolve(group._expand_input, context)}  # noqa: SLF001


def _resolve(expand_input: Any, context: Context) -> Json:
    values, _ = expand_input.resolve(context)
    return dict(values)


def _short_digest(value: Any) -> str:
    return digest(_comparable(value))[:16]


def _comparable(value: Any) -> Any:
    """The value as JSON that is the same in every process."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _comparable(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_comparable(inner) for inner in value]
    if isinstance(value, (set, frozenset)):
        return sorted(json.dumps(_comparable(inner)) for inner in value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
