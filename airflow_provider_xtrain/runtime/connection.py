"""Connects a job's driver process to Ray, with the runtime environment that all its workers need."""

import json
import os
from typing import Any

import ray

from ..run.arguments.spec import Spec
from ..run.values import Json
from .common import startup, user_code
from .forkserver.job import fast_start_settings

_RAYS_INIT = ray.init
"""A Ray program's process replaces `ray.init`."""

_DEFAULT_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # `ControllerEvents` runs it in a thread
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each printed line twice
    # Ray Train sets this for its own actors. A process can be forked only if it has the variables of the others.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


def runtime_env_for(spec: Spec, run_uri: str, attempt: int, own: Json) -> Json:
    """What to add to the job's runtime environment. `own` is what a Ray program has passed to `ray.init`."""
    of_job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    variables = {name: os.environ.get(name, value) for name, value in _DEFAULT_VARIABLES.items()}
    setup_hook = f"{startup.__name__}.defer_gc"
    if spec.ray_script:
        setup_hook = f"{user_code.__name__}.prepare_worker_of_program"
        variables[user_code.JOB_VARIABLE] = f"{attempt} {run_uri}"
        script_folder = os.path.dirname(spec.ray_script)
        if script_folder:  # a worker starts in the shipped folder, and must find the modules beside the script
            paths = [script_folder, of_job.get("env_vars", {}).get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    added = {**own, "env_vars": variables | own.get("env_vars", {})}
    added |= fast_start_settings(spec, of_job | own, ray.util.get_node_ip_address())
    if "py_modules" in own:  # the job's list has this package
        added["py_modules"] = [*of_job.get("py_modules", []), *own["py_modules"]]
    if "worker_process_setup_hook" not in of_job:
        added.setdefault("worker_process_setup_hook", setup_hook)
    return added


def connect(runtime_env: Json, **options: Any) -> Any:
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # else Ray refuses a key that the job has too
    return _RAYS_INIT(**{"logging_level": "WARNING", **options}, runtime_env=runtime_env)
