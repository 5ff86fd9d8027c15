"""What the controller adds to the job's runtime environment, for all the processes that Ray starts for it."""

import json
import os

import ray

from ...run.spec import Spec
from ...run.values import Json
from ..common import startup
from ..forkserver.job import fast_start_settings

_DEFAULT_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # `ControllerEvents` runs it in a thread
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it shows each printed line twice
    # Ray Train sets this for its own actors. A process can be forked only if it has the variables of the others.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


def connect_to_ray(spec: Spec) -> None:
    given = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    added: Json = {
        "env_vars": {name: os.environ.get(name, value) for name, value in _DEFAULT_VARIABLES.items()},
        **fast_start_settings(spec, given, ray.util.get_node_ip_address()),
    }
    if "worker_process_setup_hook" not in given:
        added["worker_process_setup_hook"] = f"{startup.__name__}.defer_gc"
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # else Ray refuses a key that the job has too
    ray.init(logging_level="WARNING", runtime_env=added)
