"""The controller's side of fast starts: whether to use them, what to preload, and the job's `py_executable`."""

import os
import shlex
import socket
import sys
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...run.arguments.spec import Spec
from ...run.logs import ignoring
from ...run.ray_versions import release_of
from ..common.process import say
from .scripts import begins_by_importing_torch

SWITCH = "XTRAIN_FAST_START"
_RUNTIME = __name__.rsplit(".", 2)[0]
_IMPORTED_LATER_BY_RAY = ("pydantic.v1", "starlette.datastructures", "pyarrow.json", "rich.console")
"""Each of Ray's workers imports these modules, if they are installed."""
_LIBRARIES_MAY_BE_PRELOADED_FROM = (2, 61)
"""In an older Ray, importing Train, Tune or Data seeds its random ids, and forked workers would draw the same ones."""
_REPLACE_PYTHON = ("py_executable", "container", "image_uri", "nsight", "_nsight", "rocprof_sys", "_rocprof_sys")


def fast_start_settings(spec: Spec, runtime_env: Mapping[str, Any], host: str) -> dict[str, str]:
    """What to add to the job's runtime environment. `host` is this node's address."""
    if os.environ.get(SWITCH) == "0":
        return {}
    reason = _why_not(runtime_env)
    if reason:
        say(f"Workers start without the fork server: {reason}.")
        return {}
    # Ray passes this to bash, after it has activated the job's pip, uv or conda environment.
    python = f'"$(type -P python || echo {shlex.quote(sys.executable)})"'
    arguments = [f"fork-{uuid.uuid4().hex[:12]}", host, str(_listen(host)), ",".join(modules_to_preload(spec))]
    return {"py_executable": f"{python} -m {__package__}.launcher {shlex.join(arguments)}"}


def modules_to_preload(spec: Spec) -> list[str]:
    modules = ["boto3", "ray", *_IMPORTED_LATER_BY_RAY, f"{_RUNTIME}.coordinator.client"]
    libraries = ["ray.tune"]
    if spec.num_workers:
        libraries += [f"{_RUNTIME}.train.workers"]
    if spec.sweep or spec.ray_script:
        libraries += [f"{_RUNTIME}.tune.trial"]
    if spec.script:
        has_torch_trainer = False
        needs_torch = any(begins_by_importing_torch(spec.script, Path(folder)) for folder in sys.path)
    elif spec.ray_script:
        has_torch_trainer = needs_torch = _mentions_torch(spec.ray_script.removeprefix("-m ").removesuffix(".py"))
    else:
        has_torch_trainer = bool(spec.num_workers) and "torch" in (spec.trainer or "torch").lower()
        needs_torch = has_torch_trainer or _mentions_torch(spec.entrypoint.partition(":")[0])
    if needs_torch:
        modules += ["torch", "torch._dynamo"]  # the first optimizer imports the second
    if has_torch_trainer:
        libraries += ["ray.train.torch"]
    if release_of(version("ray")) >= _LIBRARIES_MAY_BE_PRELOADED_FROM:
        modules += libraries
    return modules


def _mentions_torch(module: str) -> bool:
    relative = module.replace(".", "/") + ".py"
    for folder in sys.path:
        with ignoring(OSError):
            return b"torch" in Path(folder, relative).read_bytes()
    return False


def _why_not(runtime_env: Mapping[str, Any]) -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if "UV_RUN_RECURSION_DEPTH" in os.environ:  # Ray then sets py_executable itself
        return "the job runs under `uv run`"
    for name in _REPLACE_PYTHON:
        if runtime_env.get(name):
            return f"runtime_env has {name}"
    return None


def _listen(host: str) -> int:
    """Each fork server connects to this port, and ends when its connection does, which is when this process ends.

    Connections stay in the kernel's queue: none is accepted, so nothing is read from them.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=65535)
    port: int = listener.getsockname()[1]
    listener.detach()
    return port
