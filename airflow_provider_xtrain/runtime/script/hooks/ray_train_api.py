"""Makes `ray.train.report()`, `get_checkpoint()` and `get_context()` work outside Ray's workers."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from ray import cloudpickle

from ....run.errors import InputError
from ...common.after_import import after_import
from ...ray_compat.function_utils import using_devices, using_function_utils
from ...worker.function_utils import SessionFunctionUtils, refusing_fit
from ...worker.ray_checkpoints import CheckpointReporter
from ...worker.session import WorkerSession
from .reports import ScriptReports


def serve_ray_train(session: WorkerSession, reports: ScriptReports | None, until: ExitStack) -> None:
    until.enter_context(using_function_utils(_FunctionUtils(session, reports)))
    until.enter_context(refusing_fit(session.context.spec))
    devices = partial(_devices, session.context.spec.use_gpu)
    until.enter_context(after_import("ray.train.torch", lambda: until.enter_context(using_devices(devices))))


def _devices(use_gpu: bool) -> list[Any]:
    import torch

    if use_gpu and torch.cuda.is_available():
        return [torch.device(f"cuda:{os.environ['LOCAL_RANK']}")]
    return [torch.device("cpu")]


class _FunctionUtils(SessionFunctionUtils):
    def __init__(self, session: WorkerSession, reports: ScriptReports | None) -> None:
        super().__init__(_RaysPart(session), session, CheckpointReporter(session))
        self._reports = reports

    def report(self, metrics: Mapping[str, Any], checkpoint: Any = None, *args: Any, **kwargs: Any) -> None:
        is_taken = self._reports and self._reports.take(metrics, has_checkpoint=checkpoint is not None)
        if not is_taken:
            super().report(metrics, checkpoint, *args, **kwargs)


class _RaysPart:
    """What Ray's own `TrainFnUtils` and `TrainContext` do in a worker."""

    def __init__(self, session: WorkerSession) -> None:
        self._session = session

    def is_distributed(self) -> bool:
        return True

    def get_context(self) -> "_RaysPart":
        return self

    def get_preemption_info(self) -> None:
        return None

    def barrier(self) -> None:
        self.broadcast_from_rank_zero(None)

    def broadcast_from_rank_zero(self, data: Any) -> Any:
        own = b"" if self._session.rank_info.rank else cloudpickle.dumps(data)
        by_rank = self._session.all_gather("broadcast", own)
        return cloudpickle.loads(by_rank[0])

    def get_experiment_name(self) -> str:
        return f"xtrain-{self._session.context.run_id[:8]}-{self._session.context.attempt}"

    def get_world_size(self) -> int:
        return self._session.rank_info.world_size

    def get_world_rank(self) -> int:
        return self._session.rank_info.rank

    def get_local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"])

    def get_local_world_size(self) -> int:
        return int(os.environ["LOCAL_WORLD_SIZE"])

    def get_node_rank(self) -> int:
        return int(os.environ["GROUP_RANK"])

    def get_storage(self) -> None:
        raise InputError("get_storage() works only in a function on a cluster. Save to a local folder and report that.")
