"""Templates that keep their types, and upstream values that may not go missing."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, XComArg

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import Context

_LONE_EXPRESSION = re.compile(r"\s*\{\{-?((?:(?!\{\{|\}\}).)+?)-?\}\}\s*", re.DOTALL)


def is_settled(value: Any) -> bool:
    """Whether a value is known when the DAG is parsed: no template or upstream value is in it."""
    if isinstance(value, str):
        return "{{" not in value and "{%" not in value
    if isinstance(value, (Mapping, list, tuple)):
        return all(map(is_settled, value.values() if isinstance(value, Mapping) else value))
    return not hasattr(value, "iter_references")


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
            if lone := _LONE_EXPRESSION.fullmatch(content):
                evaluate = (jinja_env or self.get_template_env()).compile_expression(lone[1], undefined_to_none=False)
                value = evaluate(**context)
                if value is None and "xcom_pull" in content:
                    self._missing_upstream = content
                if value is None or isinstance(value, (bool, int, float, str, list, tuple, dict)):
                    return value
        rendered = super().render_template(content, context, jinja_env, seen_oids)
        if rendered is None and isinstance(content, XComArg):
            self._missing_upstream = repr(content)
        return rendered
