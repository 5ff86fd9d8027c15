"""What training code may import: exact resume and cheap checkpoints for a torch loop, and its weights afterwards."""

from .loop import Loop
from .weights import export_weights, load_weights

__all__ = ["Loop", "export_weights", "load_weights"]
