"""`XTrainOperator`."""

from .base import TrainingOperator


class XTrainOperator(TrainingOperator):
    """Run a Ray Train function, or a `torchrun` script, on Ray. A retry or a clear resumes from its last checkpoint.

    Returns `run_uri`, `checkpoint`, `best_checkpoint`, `metrics` and `attempt_count`, each also an XCom of its own.
    """
