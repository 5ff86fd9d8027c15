"""A script on Ray Train's workers. Each worker starts one process, as `torchrun` would."""

from pathlib import Path

import ray
from ray.train.backend import Backend, BackendConfig

from ..script.process import ScriptProcess
from ..script.rank import run_script
from ..script.torchrun import torchrun_variables
from ..worker.session import WorkerSession


class _ScriptBackend(Backend):  # type: ignore[misc]
    """It starts no process group. Each worker sees its node's GPUs of the job, so that `LOCAL_RANK` picks one."""

    share_cuda_visible_devices = True


class ScriptConfig(BackendConfig):  # type: ignore[misc]
    backend_cls = _ScriptBackend


def run_script_on_worker(session: WorkerSession, _storage: Path) -> None:
    variables = torchrun_variables(session, ray.util.get_node_ip_address())
    run_script(session, ScriptProcess(session, variables))
