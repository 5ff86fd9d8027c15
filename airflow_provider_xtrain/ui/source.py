"""The checkpoint that a warm start took its weights from."""

import re
from collections.abc import Callable

from ..run.arguments.location import task_uri
from ..run.errors import XTrainError
from ..run.journal.folder import Run
from ..run.logs import ignoring
from ..run.values import Json
from .cells import metric_cells
from .locate import Identity

_CHECKPOINT = re.compile(r"(?P<run>(?P<dag_id>[^/]+)/.+/gen-\d+)/(?P<path>attempts/\d+/[^\0]+)")


def describe_source(run: Run, identity: Identity, may_read_dag: Callable[[str], bool]) -> Json | None:
    """Its `uri`. If its run is in the same storage and the user may read it, also its `step`, `metrics` and `task`."""
    uri = run.journal.state.source
    if not uri:
        return None
    storage = run.task_uri.removesuffix(task_uri("", **vars(identity)))
    found = _CHECKPOINT.fullmatch(uri.removeprefix(f"{storage}/"))
    is_in_storage = uri.startswith(f"{storage}/") and ".." not in uri.split("/")
    source = {"uri": uri}
    if is_in_storage and found and may_read_dag(found["dag_id"]):
        with ignoring(XTrainError):
            source |= _details(Run(f"{storage}/{found['run']}", run.access), found["dag_id"], found["path"])
    return source


def _details(run: Run, dag_id: str, path: str) -> Json:
    state = run.journal.read()
    details: Json = {}
    checkpoint = state.checkpoint_at(path)
    if checkpoint:
        counts_epochs = "epoch" in checkpoint.metrics and not {"step", "global_step"} & checkpoint.metrics.keys()
        details["unit"] = "epoch" if counts_epochs else "step"
        details["step"] = checkpoint.step
        details["metrics"] = metric_cells(checkpoint.metrics)
    if state.attempt and state.attempt.dag_run_id:
        task_id, _, index = state.attempt.task_path.partition("/")
        map_index = int(index) if index.isdecimal() else -1
        details["task"] = vars(Identity(dag_id, state.attempt.dag_run_id, task_id, map_index))
    return details
