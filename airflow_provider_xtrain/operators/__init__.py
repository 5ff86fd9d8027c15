"""The operators. Parsing a DAG imports this, so it loads nothing heavy until a task runs."""

from .train import XTrainOperator

__all__ = ["XTrainOperator"]
