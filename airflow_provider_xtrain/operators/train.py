"""`XTrainOperator`."""

from .base import TrainingOperator


class XTrainOperator(TrainingOperator):
    """Run a Ray Train function, a `torchrun` script or a Ray program. A retry or a clear resumes it.

    Returns a dict with `run_uri`, `checkpoint`, `best_checkpoint`, `best_metrics` and more, each also an XCom.
    """
