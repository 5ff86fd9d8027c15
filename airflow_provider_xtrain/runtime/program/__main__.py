"""A Ray program's process. It is a Ray driver of its own, which the program connects with `ray.init`."""

import atexit
import json
import os
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...run.journal.folder import Run
from ...run.values import build
from ..common import startup
from ..common.process import ACCESS, end_with_the_parent, say
from ..common.user_code import error_behind, prepare_for_user_code, run_main_module
from ..connection import connect, runtime_env_for
from ..ray_compat.fit_calls import replacing
from .process import ProgramSetup
from .stages import Stages
from .trainers import Trainers
from .tuners import Tuners

_DRIVER_OPTIONS = (
    "configure_logging",
    "ignore_reinit_error",
    "job_config",
    "log_to_driver",
    "logging_config",
    "logging_format",
    "logging_level",
    "namespace",
)
"""The arguments of `ray.init` that apply. The others choose or start a cluster, which the task has done."""


def _init(stages: Stages, address: str | None = None, *, runtime_env: Any = None, **options: Any) -> Any:
    """Takes the place of `ray.init`, which Ray also calls by itself at its first use."""
    startup.resume_gc()
    given = {"address": None if address == "auto" else address, **options}
    ignored = [name for name, value in given.items() if value is not None and name not in _DRIVER_OPTIONS]
    if ignored:
        say(f"ray.init connects to the task's cluster, and ignores {', '.join(ignored)}.")
    setup = stages.setup
    added = setup.runtime_env
    if runtime_env:
        added = runtime_env_for(stages.task_spec, setup.run_uri, setup.attempt, dict(runtime_env))
    return connect(dict(added), **{name: options[name] for name in _DRIVER_OPTIONS if name in options})


def main(setup: ProgramSetup) -> None:
    end_with_the_parent()
    startup.defer_gc()
    os.environ.setdefault("RAY_DATA_DISABLE_PROGRESS_BARS", "1")  # they would fill the task's log
    prepare_for_user_code(setup.run_uri, setup.attempt)
    stages = Stages(Run(setup.run_uri, ACCESS), setup)
    hooks = ExitStack()
    atexit.register(hooks.close)  # not sooner, as the program's threads may still call fit()
    hooks.enter_context(replacing("ray:", "init", partial(_init, stages)))
    Trainers(stages).install(hooks)
    Tuners(stages).install(hooks)
    spec = stages.task_spec
    assert spec.ray_script is not None
    try:
        run_main_module(spec.ray_script, spec.args)
    except BaseException as error:
        cause = error_behind(error)
        if cause:
            stages.program_raised(cause)
        if isinstance(error, SystemExit):
            raise
        sys.exit(1)


if __name__ == "__main__":
    main(build(ProgramSetup, json.loads(sys.argv[1])))
