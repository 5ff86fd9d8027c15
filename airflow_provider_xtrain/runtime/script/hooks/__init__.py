"""Hooks in torch, Transformers, Lightning and TensorBoard. They run in the script's process, and call its worker."""
