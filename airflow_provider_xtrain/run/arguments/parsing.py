"""Checks the arguments that people give and turns them into a `Spec`, by the declarations in spec.py."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import InputError
from ..values import Json, build
from .checks import AUTO, PREVIOUS, Check
from .combinations import check_sweep, check_training
from .spec import KUBERAY_ORPHAN_TIMEOUT, NO_TEMPLATES, ORPHAN_TIMEOUT, Spec, Sweep, TaskOptions

_PROGRAMS = {
    "entrypoint": "A function takes `config`, and calls get_checkpoint() and report().",
    "script": "A script takes `args`, and no `config`. It reads its own data, and starts its own process group.",
    "ray_script": "A ray_script takes `args`, builds its own trainer, and ends by itself or at execution_timeout.",
}
"""The arguments that say what to run, each with the advice for an argument that does not apply to it."""


@dataclass(frozen=True)
class Argument:
    check: Check
    marks: tuple[str, ...]


def _declared_in(*classes: Any) -> dict[str, Argument]:
    arguments = {}
    for declaring_class in classes:
        for field in fields(declaring_class):
            annotations = getattr(field.type, "__metadata__", ())
            if annotations:
                arguments[field.name] = Argument(check=annotations[0], marks=annotations[1:])
    return arguments


COMMON_ARGUMENTS = _declared_in(TaskOptions, Spec)  # Airflow renders in this order, so `config` can use `storage`
SWEEP_ARGUMENTS = _declared_in(Sweep)
ARGUMENTS = COMMON_ARGUMENTS | SWEEP_ARGUMENTS


def templated(arguments: Mapping[str, Argument]) -> tuple[str, ...]:
    return tuple(name for name, argument in arguments.items() if NO_TEMPLATES not in argument.marks)


def check_arguments(given: Mapping[str, Any]) -> Json:
    """Clean the arguments that are present, alone and against each other. Unknown ones pass through."""
    clean = {name: ARGUMENTS[name].check(value, name) if name in ARGUMENTS else value for name, value in given.items()}
    _check_program(clean)
    check_training(clean)
    if _is_sweep(clean):
        check_sweep(clean)
    if clean.get("orphan_timeout") == AUTO:
        clean["orphan_timeout"] = KUBERAY_ORPHAN_TIMEOUT if clean.get("kuberay") else ORPHAN_TIMEOUT
    return clean


def with_defaults(given: Mapping[str, Any]) -> Json:
    """`num_workers` stays None here, because its default differs between a training and a sweep."""
    defaults = vars(Spec("", num_workers=None)) | {"entrypoint": None, "orphan_timeout": AUTO} | vars(TaskOptions())
    if _is_sweep(given):
        defaults |= vars(Sweep())
    declared = {name: value for name, value in defaults.items() if name in ARGUMENTS}
    return {**declared, **given}


def spec_of(arguments: Mapping[str, Any]) -> Spec:
    """Builds the spec from arguments that are complete and checked."""
    if arguments["resume_from_checkpoint"] == PREVIOUS:
        arguments = {**arguments, "resume_from_checkpoint": None, "from_previous": True}
    values = {**arguments, "entrypoint": arguments["entrypoint"] or ""}
    if _is_sweep(arguments):
        values["sweep"] = build(Sweep, arguments)
    if arguments["script"] or not _is_sweep(arguments):
        values["num_workers"] = arguments["num_workers"] or 1
    return build(Spec, values)


def _is_sweep(given: Mapping[str, Any]) -> bool:
    return not SWEEP_ARGUMENTS.keys().isdisjoint(given)


def _check_program(arguments: Json) -> None:
    named = [program for program in _PROGRAMS if arguments.get(program)]
    possible = named or [program for program in _PROGRAMS if program not in arguments]  # a template is absent
    if len(named) > 1 or not possible:
        raise InputError(
            "Give either entrypoint='train:main' for a function, script='train.py' for a torchrun script, or "
            "ray_script='train.py' for a program that calls fit()."
        )
    for name, argument in ARGUMENTS.items():
        programs = [mark for mark in argument.marks if mark in _PROGRAMS]
        if arguments.get(name) and programs and set(programs).isdisjoint(possible):
            raise InputError(f"{name} applies only with {' or '.join(programs)}. {_PROGRAMS[possible[0]]}")
