"""Templates that keep their types, and upstream values that may not go missing."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from airflow.sdk import BaseOperator, Context, XComArg
from jinja2.nativetypes import NativeEnvironment

from .run.errors import InputError

Templated = str | XComArg
"""A template, or an upstream task's output."""

_LONE_EXPRESSION = re.compile(r"\s*\{\{-?((?:(?!\{\{|\}\}).)+?)-?\}\}\s*", re.DOTALL)


def is_settled(value: Any) -> bool:
    """Whether a value is known when the DAG is parsed: no template or upstream value is in it."""
    if isinstance(value, str):
        return "{{" not in value and "{%" not in value
    if isinstance(value, Mapping):
        return all(map(is_settled, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(is_settled, value))
    return not hasattr(value, "iter_references")


def _render_without_parsing(template: str, context: Context, native_env: NativeEnvironment) -> Any:
    """A native environment parses the text that it has rendered as Python, which turns "1.10" into 1.1."""
    env: Any = native_env.overlay()
    env.concat = _join  # for macros and blocks
    return _join(env.from_string(template).generate(context))


def _join(pieces: Iterable[Any]) -> Any:
    """A single value keeps its type, and several become text."""
    values = list(pieces)
    if len(values) == 1 and not isinstance(values[0], jinja2.Undefined):
        return values[0]
    return "".join(map(str, values))


class TypedTemplates(BaseOperator):
    """`"{{ params.lr }}"` gives the value as it is, a number here. Plain text is never reinterpreted."""

    _missing_upstream: str | None = None
    """An upstream value that came back as None."""

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        if isinstance(content, str):
            if is_settled(content) or id(content) in (seen_oids or ()):  # `expand` values are data, not templates
                return content
            jinja_env = jinja_env or self.get_template_env()
            lone = _LONE_EXPRESSION.fullmatch(content)
            if lone:
                evaluate = jinja_env.compile_expression(lone[1], undefined_to_none=False)
                value = evaluate(**context)
                if value is None and "xcom_pull" in content:
                    self._missing_upstream = content
                if value is None or isinstance(value, (bool, int, float, str, list, tuple, dict)):
                    return value
            if isinstance(jinja_env, NativeEnvironment):
                return _render_without_parsing(content, context, jinja_env)
            return jinja_env.from_string(content).render(context)
        rendered = super().render_template(content, context, jinja_env, seen_oids)
        if rendered is None and isinstance(content, XComArg):
            self._missing_upstream = repr(content)
        return rendered

    def _require_upstream_values(self) -> None:
        dag = self.get_dag()
        declared = dag.task_dict.get(self.task_id) if dag else None
        expand_input = getattr(declared, "expand_input", None)
        expanded = getattr(expand_input, "value", None)
        if isinstance(expanded, dict):
            for name, source in expanded.items():
                if isinstance(source, XComArg) and getattr(self, name, "") is None:
                    self._missing_upstream = f"for {name}, from {source!r},"
        if self._missing_upstream:
            raise InputError(
                f"The upstream value {self._missing_upstream} is None, and going on without it would be wrong. "
                "Check that the upstream task ran, and that it returns this key."
            )
