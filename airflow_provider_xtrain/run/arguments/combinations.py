"""Rules between arguments that have each passed their own check.

A template is absent until Airflow has rendered it. So a rule must not take an absent argument for one that is unset.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..values import Json
from .script_args import placeholders
from .search_checks import GRIDS, MAX_TRIALS, SCHEDULERS, distributions, grid_size, lists_distributions


def check_training(given: Json) -> None:
    if given.get("kuberay") and given.get("ray_address"):
        raise InputError("kuberay makes a cluster, and ray_address names one that is running. Keep one of the two.")
    if given.get("kuberay") and given.get("entrypoint_resources"):
        raise InputError("With kuberay, the driver runs on the head pod. Drop entrypoint_resources: set 'head_memory'.")
    runtime_env = given.get("runtime_env", {})
    if given.get("code_dir") and "working_dir" in runtime_env:
        raise InputError("code_dir and runtime_env['working_dir'] both name the job's folder. Keep code_dir alone.")
    if given.get("secret_env", {}).keys() & runtime_env.get("env_vars", {}).keys():
        raise InputError("secret_env and runtime_env['env_vars'] set the same variable. Keep the one in secret_env.")

    if given.get("checkpoint_marker") and _is_unset(given, "checkpoint_glob"):
        raise InputError("checkpoint_marker names a file inside each match of checkpoint_glob. Set that too.")
    if "checkpoint" in placeholders(given.get("args", [])):
        raise InputError("{checkpoint} belongs in resume_args, which are added only when there is a checkpoint.")

    gpus = (given.get("resources_per_worker") or {}).get("GPU")
    if given.get("script") and gpus not in (None, 0, 1) and given.get("num_workers") not in (None, 1):
        raise InputError(
            "A script picks its GPU by LOCAL_RANK, so each of several workers needs exactly one. Take 'GPU' out of "
            "resources_per_worker, and set num_workers to the number of GPUs."
        )
    if gpus and _is_unset(given, "use_gpu"):
        raise InputError("resources_per_worker asks for a GPU, but use_gpu is False. Set use_gpu=True.")
    if gpus == 0 and given.get("use_gpu"):
        raise InputError("use_gpu is True, but resources_per_worker asks for 0 GPUs. Drop one of the two.")


def check_sweep(given: Json) -> None:
    if given.get("ray_script"):
        raise InputError("A ray_script has its own Tuner, so it needs no sweep's arguments. Use XTrainOperator.")
    if given.get("max_train_time"):
        raise InputError("A sweep's time is limited by time_budget, and a trial's by stop={'time_total_s': ...}.")
    if given.get("errored_trials") == "ignore" and _is_unset(given, "max_errored_trials"):
        raise InputError("errored_trials='ignore' needs max_errored_trials above 0, or no retry could ever succeed.")
    if (given.get("checkpoint_glob") or "").startswith("/"):
        raise InputError(
            "Trials would share the folder of an absolute checkpoint_glob. Give the script a relative one."
        )
    if given.get("resources_per_trial") and (given.get("script") or given.get("num_workers")):
        raise InputError("With a script or num_workers, a trial has its workers' resources. Use resources_per_worker.")
    for name in ("resources_per_worker", "datasets", "trainer", "trainer_options"):
        if given.get(name) and _is_unset(given, "script") and _is_unset(given, "num_workers"):
            raise InputError(
                f"{name} applies to distributed trials. Set num_workers. "
                "For a Tune function or class, use resources_per_trial."
            )
    _check_search(given)


def _check_search(given: Json) -> None:
    space = given.get("search_space", {})
    samples = given.get("num_samples", 1)
    if grid_size(space) * abs(samples) > MAX_TRIALS:
        raise InputError(
            f"The grid times num_samples makes more than {MAX_TRIALS:,} trials. Sample with 'choice' instead of 'grid'."
        )
    if samples < 0 and _is_unset(given, "time_budget"):
        raise InputError("num_samples=-1 draws trials without end, so it needs a time_budget.")

    uses_optuna = (given.get("searcher") or {}).get("name") == "optuna"
    scheduler = (given.get("scheduler") or {}).get("name")
    if uses_optuna and any(kind in GRIDS for kind, _ in distributions(space)):
        raise InputError("Optuna cannot search a 'grid'. Use 'choice', or the default searcher.")
    if uses_optuna and lists_distributions(space):
        raise InputError(
            "Optuna cannot draw a distribution inside a list or a 'choice'. Give it a key, or use the default searcher."
        )
    if uses_optuna and scheduler == "pbt":
        raise InputError("PBT chooses its own values, so it cannot be used with Optuna. Drop one of the two.")
    if (uses_optuna or scheduler in SCHEDULERS[1:]) and _is_unset(given, "metric"):
        raise InputError("This searcher or scheduler compares trials, so it needs `metric`.")
    if given.get("script") and scheduler == "pbt":
        raise InputError("PBT changes values in mid-training, and a script would load the old ones. Use 'asha'.")
    if given.get("script") and "args" in given and isinstance(space, dict):
        check_searched_values_are_used(space, given["args"])


def check_searched_values_are_used(space: Mapping[str, Any], args: list[str]) -> None:
    """A script sees only its `args`, so without a placeholder all trials would be the same."""
    used = {name.partition(".")[0] for name in placeholders(args)} | placeholders(args)
    for name in space:
        if name not in used:
            raise InputError(
                f"search_space has {name!r}, which args do not use. Add it, as in ['--{name}', '{{{name}}}']."
            )


def _is_unset(given: Json, name: str) -> bool:
    return name in given and not given[name]
