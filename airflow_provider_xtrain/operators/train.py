"""`XTrainOperator`."""

from .base import TrainingOperator


class XTrainOperator(TrainingOperator):
    """Run a Ray Train function, or a `torchrun` script, on Ray. A retry or a clear resumes from its last checkpoint.

    Returns a dict with `run_uri`, `checkpoint`, `best_checkpoint`, `best_metrics` and more, each also an XCom.
    """
