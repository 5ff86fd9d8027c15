"""`XTrainOperator`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..run.values import Json, build
from .base import TrainingOperator

if TYPE_CHECKING:
    from ..run.spec import Spec


class XTrainOperator(TrainingOperator):
    """Run a Ray Train function as a distributed `TorchTrainer`. A retry or a clear resumes from its last checkpoint.

    Returns `run_uri`, `checkpoint`, `best_checkpoint`, `metrics` and `attempt_count`, each also an XCom of its own.
    """

    def _spec(self, arguments: Json) -> Spec:
        from ..run.spec import Spec

        return build(Spec, {**arguments, "num_workers": arguments["num_workers"] or 1})
