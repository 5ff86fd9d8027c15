"""`@task.xtrain`: a training function written in the DAG's own file."""

from __future__ import annotations

import ast
import builtins
import inspect
import symtable
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from .operators import XTrainOperator
from .run.errors import InputError
from .run.values import Json

if TYPE_CHECKING:
    from .launch.bundle import Package

_MODULE = "xtrain_task"
_CALLER = """

def xtrain_main(config):
    return {name}(**config)
"""


class XTrainDecoratedOperator(DecoratedOperator, XTrainOperator):
    """Ships the function's source alone, since the cluster cannot import the DAG. Its arguments are the `config`."""

    custom_operator_name = "@task.xtrain"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *XTrainOperator.template_fields)
    template_fields_renderers = DecoratedOperator.template_fields_renderers | XTrainOperator.template_fields_renderers

    def __init__(self, *, python_callable: Callable[..., Any], **kwargs: Any) -> None:
        given = sorted({"entrypoint", "config", "script"} & set(kwargs))
        if given:
            raise InputError(f"@task.xtrain takes no {given[0]}: it runs the function, with the arguments of its call.")
        self._source = standalone_source(python_callable)
        super().__init__(python_callable=python_callable, entrypoint=f"{_MODULE}:xtrain_main", **kwargs)

    def _arguments(self) -> Json:
        signature = inspect.signature(self.python_callable)
        self.config = dict(zip(signature.parameters, self.op_args, strict=False)) | dict(self.op_kwargs)
        return super()._arguments()

    def _module(self) -> Package:
        from .launch.bundle import module_package

        return module_package(_MODULE, self._source + _CALLER.format(name=self.python_callable.__name__))


def xtrain_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = True, **kwargs: Any
) -> TaskDecorator:
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=XTrainDecoratedOperator,
        **kwargs,
    )


def standalone_source(function: Callable[..., Any]) -> str:
    """The function without its decorators, as a module. Comments and its place in the file do not change it."""
    source = inspect.getsource(function)
    if source[0].isspace():  # it is indented, and dedenting it would change its strings
        block: Any = ast.parse(f"if True:\n{source}").body[0]
    else:
        block = ast.parse(source)
    definition = block.body[0]
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    unnamed_kinds = kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}
    if not isinstance(definition, ast.FunctionDef) or unnamed_kinds:
        raise InputError("@task.xtrain needs a plain `def` whose arguments can all be given by name.")
    definition.decorator_list = []
    module = f"from __future__ import annotations\n{ast.unparse(definition)}\n"
    outside = set(_global_names(symtable.symtable(module, _MODULE, "exec"))) - {definition.name, *dir(builtins)}
    if outside:
        raise InputError(
            f"{function.__name__} uses {', '.join(sorted(outside))} from outside itself, but only its own source "
            "goes to the cluster. Import and define inside it, pass values as arguments, or use code_dir."
        )
    return module


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for inner in scope.get_children():
        yield from _global_names(inner)
