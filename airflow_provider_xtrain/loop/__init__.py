"""What training code may import: exact resume and cheap checkpoints for a torch loop."""

from .loop import Loop

__all__ = ["Loop"]
