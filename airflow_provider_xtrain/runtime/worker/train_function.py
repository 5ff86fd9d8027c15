"""Inside each Ray Train worker: the user's function, with `report` and `get_checkpoint` redirected to the session."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import ray.train

from ...run.arguments.resources import resource_demand
from ...run.logs import ignoring
from ..common import startup
from ..common.scratch import Scratch
from ..common.user_code import call_function, load_function, prepare_for_user_code
from ..coordinator.messages import RankInfo
from ..ray_compat.function_utils import replace_function_utils
from .context import AttemptContext
from .failure import WorkerFailedError
from .function_utils import SessionFunctionUtils, refusing_fit
from .rank_monitor import monitoring
from .ray_checkpoints import CheckpointReporter
from .session import WorkerSession, current_session

Work = Callable[[WorkerSession, Path], Any]
"""What a worker does. It gets its session, which it finishes, and the folder that Ray has as its `storage_path`."""


def run_on_worker(context: AttemptContext, storage: Path, work: Work) -> Any:
    prepare_for_user_code(context.run_uri, context.attempt)
    train = ray.train.get_context()
    group_id = ray.util.get_current_placement_group().id.hex()
    rank_info = RankInfo(context.trial, group_id, train.get_world_rank(), train.get_world_size())
    gpus = resource_demand(context.spec)[1].get("GPU", 0)
    session = WorkerSession(context, rank_info, ray.get_runtime_context().get_node_id(), gpus, ray.get_gpu_ids())
    held_storage = Scratch(storage.name, storage.parent)
    try:
        _forget_earlier_workers(storage, train.get_experiment_name(), group_id)
        session.begin()
        return work(session, storage)
    except BaseException as error:
        raise WorkerFailedError.wrap(session.fail(error).headline(), error) from None
    finally:
        held_storage.close()
        session.close()


def run_entrypoint(session: WorkerSession, storage: Path) -> None:
    context = session.context
    run_function(lambda: (load_function(context.spec.entrypoint, "entrypoint"), context.config), session, storage)


def run_function(load: Callable[[], tuple[Any, Any]], session: WorkerSession, storage: Path) -> Any:
    """`load` returns a function of one config, and that config. Returns what the function does."""
    session.use_working_folder(Path.cwd())
    reporter = CheckpointReporter(session, storage)
    replace_function_utils(lambda original: SessionFunctionUtils(original, session, reporter))
    with refusing_fit(session.context.spec), monitoring(session.context, session.rank_info):
        function, config = load()
        startup.resume_gc()
        session.stopwatch.count_the_rest_as("starting")
        value = call_function(function, config)
    session.finish()
    reporter.delete_earlier()
    return value


def _forget_earlier_workers(storage: Path, experiment: str, group_id: str) -> None:
    """Ray gives restarted workers the same working folder and storage, with all that the failed ones left there."""
    if os.getcwd().endswith(f"/{experiment}"):
        os.makedirs(group_id, exist_ok=True)
        os.chdir(group_id)
    for path in (storage / experiment).glob("[!.]*"):  # no rank runs the user's code before all have joined
        shutil.rmtree(path, ignore_errors=True)
        with ignoring(OSError):
            path.unlink()


def keep_artifacts() -> None:
    if session := current_session():
        session.keep_artifacts()
