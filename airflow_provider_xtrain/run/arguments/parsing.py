"""Checks the arguments that people give and turns them into a `Spec`, by the declarations in spec.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import InputError
from ..values import Json, build
from .checks import AUTO, PREVIOUS, Check
from .script_args import placeholders
from .search_checks import GRIDS, MAX_TRIALS, SCHEDULERS, distributions, grid_size, lists_distributions
from .spec import KUBERAY_ORPHAN_TIMEOUT, NO_TEMPLATES, ORPHAN_TIMEOUT, Spec, Sweep, TaskOptions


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
_ALL = COMMON_ARGUMENTS | SWEEP_ARGUMENTS


def templated(arguments: Mapping[str, Argument]) -> tuple[str, ...]:
    return tuple(name for name, argument in arguments.items() if NO_TEMPLATES not in argument.marks)


def check_arguments(given: Mapping[str, Any]) -> Json:
    """Clean the arguments that are present, alone and against each other. Unknown ones pass through."""
    clean = {name: _ALL[name].check(value, name) if name in _ALL else value for name, value in given.items()}
    _check_combinations(clean)
    if clean.get("script") and "args" in clean and isinstance(clean.get("search_space"), dict):
        check_searched_values_are_used(clean["search_space"], clean["args"])
    if clean.get("orphan_timeout") == AUTO:
        clean["orphan_timeout"] = KUBERAY_ORPHAN_TIMEOUT if clean.get("kuberay") else ORPHAN_TIMEOUT
    return clean


def with_defaults(given: Mapping[str, Any]) -> Json:
    """`num_workers` stays None here, because its default differs between a training and a sweep."""
    defaults = vars(Spec("", num_workers=None)) | {"entrypoint": None, "orphan_timeout": AUTO} | vars(TaskOptions())
    if _is_sweep(given):
        defaults |= vars(Sweep())
    declared = {name: value for name, value in defaults.items() if name in _ALL}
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


def check_searched_values_are_used(space: Mapping[str, Any], args: list[str]) -> None:
    """A script sees only its `args`, so without a placeholder all trials would be the same."""
    used = {name.partition(".")[0] for name in placeholders(args)} | placeholders(args)
    for name in space:
        if name not in used:
            raise InputError(
                f"search_space has {name!r}, which args do not use. Add it, as in ['--{name}', '{{{name}}}']."
            )


def _is_sweep(given: Mapping[str, Any]) -> bool:
    return not SWEEP_ARGUMENTS.keys().isdisjoint(given)


def _name(chosen: Json | None) -> str | None:
    return chosen["name"] if chosen else None


def _check_combinations(arguments: Json) -> None:
    """A rule is skipped if one of its arguments is absent, as a template is until Airflow has rendered it."""

    def are_present(names: str) -> bool:
        return arguments.keys() >= set(names.split())

    def count_set(names: str) -> int:
        return sum(bool(arguments[name]) for name in names.split())

    if are_present(_PROGRAMS) and count_set(_PROGRAMS) != 1:
        raise InputError(
            "Give either entrypoint='train:main' for a function, script='train.py' for a torchrun script, or "
            "ray_script='train.py' for a program that calls fit()."
        )
    for (names, excluded), message in _EXCLUDES.items():
        if are_present(f"{names} {excluded}") and count_set(names) and count_set(excluded):
            raise InputError(message)
    for (names, needed), message in _NEEDS.items():
        if are_present(f"{names} {needed}") and count_set(names) and not count_set(needed):
            raise InputError(message)
    conflicts = _CONFLICTS + _SWEEP_CONFLICTS if _is_sweep(arguments) else _CONFLICTS
    for names, is_conflict, message in conflicts:
        if are_present(names) and is_conflict(*(arguments[name] for name in names.split())):
            raise InputError(message)


_PROGRAMS = "entrypoint script ray_script"

_EXCLUDES = {
    ("ray_script", "config datasets trainer trainer_options"): (
        "A ray_script builds its own trainer, so it takes `args`, and no config, datasets, trainer or trainer_options."
    ),
    ("ray_script", "max_train_time"): (
        "A ray_script decides itself when to end, so it takes no max_train_time. Use execution_timeout."
    ),
    ("script", "config"): "A script takes `args`, and no `config`.",
    ("script", "datasets trainer"): (
        "A script reads its own data and starts its own process group, so it takes no `datasets` or `trainer`."
    ),
    ("script", "resources_per_trial"): (
        "A script's trial runs on num_workers workers, one by default. Use resources_per_worker."
    ),
    ("num_workers", "resources_per_trial"): (
        "With num_workers, a trial's resources are those of its workers. Use resources_per_worker."
    ),
    ("kuberay", "ray_address"): (
        "kuberay makes a cluster for the task, and ray_address names one that is running. Keep one of the two."
    ),
    ("kuberay", "entrypoint_resources"): (
        "With kuberay, the job's driver runs on the head pod. Drop entrypoint_resources, and set 'head_memory'."
    ),
}
"""If the argument on the left is set, none of those on the right may be."""

_NEEDS = {
    ("args", "script ray_script"): "args apply to a `script` or a `ray_script`. A function takes `config`.",
    ("exclude", "script ray_script"): "exclude applies to the working folder of a `script` or a `ray_script`.",
    ("resume_args checkpoint_glob", "script"): (
        "resume_args and checkpoint_glob apply to a `script`. A training function calls report()."
    ),
    ("warm_start_args metric_patterns", "script"): (
        "warm_start_args and metric_patterns apply to a `script`. A function calls get_checkpoint() and report()."
    ),
    ("checkpoint_marker", "checkpoint_glob"): (
        "checkpoint_marker names a file inside each match of checkpoint_glob. Set that too."
    ),
}
"""If an argument on the left is set, one of those on the right must be."""

_Conflict = tuple[str, Callable[..., object], str]
"""Values that cannot go together: the arguments' names, a test that takes their values, and the message."""

_CONFLICTS: list[_Conflict] = [
    (
        "script resources_per_worker num_workers",
        lambda script, resources, workers: (
            script and (resources or {}).get("GPU") not in (None, 0, 1) and workers not in (None, 1)
        ),
        "A script picks its GPU by LOCAL_RANK, so each of several workers needs exactly one. Take 'GPU' out of "
        "resources_per_worker, and set num_workers to the number of GPUs.",
    ),
    (
        "args",
        lambda args: "checkpoint" in placeholders(args),
        "{checkpoint} belongs in resume_args, which are added only when there is a checkpoint.",
    ),
    (
        "secret_env runtime_env",
        lambda secrets, runtime_env: secrets.keys() & runtime_env["env_vars"].keys(),
        "secret_env and runtime_env['env_vars'] set the same variable. Keep the one in secret_env.",
    ),
    (
        "resources_per_worker use_gpu",
        lambda resources, use_gpu: (resources or {}).get("GPU") and not use_gpu,
        "resources_per_worker asks for a GPU, but use_gpu is False. Set use_gpu=True.",
    ),
    (
        "resources_per_worker use_gpu",
        lambda resources, use_gpu: (resources or {}).get("GPU") == 0 and use_gpu,
        "use_gpu is True, but resources_per_worker asks for 0 GPUs. Drop one of the two.",
    ),
    (
        "code_dir runtime_env",
        lambda code_dir, runtime_env: code_dir and "working_dir" in runtime_env,
        "code_dir and runtime_env['working_dir'] both name the job's folder. Keep code_dir alone.",
    ),
]
_SWEEP_CONFLICTS: list[_Conflict] = [
    ("ray_script", bool, "A ray_script has its own Tuner, so it needs no sweep's arguments. Use XTrainOperator."),
    (
        "script scheduler",
        lambda script, scheduler: script and _name(scheduler) == "pbt",
        "PBT changes values in mid-training, and a script that resumes would load the old ones. Use 'asha'.",
    ),
    (
        "checkpoint_glob",
        lambda glob: glob and glob.startswith("/"),
        "Trials would share the folder of an absolute checkpoint_glob. Give the script a relative output folder.",
    ),
    ("max_train_time", bool, "A sweep's time is limited by time_budget, and a trial's by stop={'time_total_s': ...}."),
    (
        "search_space num_samples",
        lambda space, samples: grid_size(space) * abs(samples) > MAX_TRIALS,
        f"The grid times num_samples makes more than {MAX_TRIALS:,} trials. Sample with 'choice' instead of 'grid'.",
    ),
    (
        "num_samples time_budget",
        lambda samples, budget: samples < 0 and budget is None,
        "num_samples=-1 draws trials without end, so it needs a time_budget.",
    ),
    (
        "errored_trials max_errored_trials",
        lambda policy, most: policy == "ignore" and most == 0,
        "errored_trials='ignore' needs max_errored_trials above 0, or no retry could ever succeed.",
    ),
    (
        "searcher search_space",
        lambda searcher, space: _name(searcher) == "optuna" and any(kind in GRIDS for kind, _ in distributions(space)),
        "Optuna cannot search a 'grid'. Use 'choice', or the default searcher.",
    ),
    (
        "searcher search_space",
        lambda searcher, space: _name(searcher) == "optuna" and lists_distributions(space),
        "Optuna cannot draw a distribution inside a list or a 'choice'. Give it a key, or use the default searcher.",
    ),
    (
        "searcher scheduler",
        lambda searcher, scheduler: _name(searcher) == "optuna" and _name(scheduler) == "pbt",
        "PBT chooses its own values, so it cannot be used with Optuna. Drop one of the two.",
    ),
    (
        "metric searcher scheduler",
        lambda metric, *both: not metric and {*map(_name, both)} & {"optuna", *SCHEDULERS[1:]},
        "This searcher or scheduler compares trials, so it needs `metric`.",
    ),
    (
        "script num_workers resources_per_worker datasets trainer trainer_options",
        lambda script, workers, *for_workers: not script and not workers and any(for_workers),
        "resources_per_worker, datasets, trainer and trainer_options apply to distributed trials. Set num_workers. "
        "For a Tune function or class, use resources_per_trial.",
    ),
]
