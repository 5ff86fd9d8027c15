"""`XTrainOperator`."""

from .base import TrainingOperator


class XTrainOperator(TrainingOperator):
    """Run a Ray Train function, a `torchrun` script or a Ray program. A retry or a clear resumes it.

    Most tasks need six arguments:

    :param entrypoint: The training function, as "module:function". Give `script` or `ray_script` in its place to run
        a file as it is, with `args`.
    :param code_dir: The folder to ship to the cluster, relative to the DAG file.
    :param config: The dict that the function is called with.
    :param num_workers: How many workers train. The default is one.
    :param use_gpu: Whether each worker gets a GPU.
    :param metric: The reported value that ranks checkpoints.

    docs/reference.md describes the others, in the groups of the signature.

    Returns a dict with `run_uri`, `checkpoint`, `best_checkpoint`, `best_metrics` and more, each also an XCom.
    """
