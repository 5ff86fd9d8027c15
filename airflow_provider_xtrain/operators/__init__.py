"""The operators. Parsing a DAG imports this, so it loads nothing heavy until a task runs."""

from .train import XTrainOperator
from .tune import XTuneOperator

__all__ = ["XTrainOperator", "XTuneOperator"]
