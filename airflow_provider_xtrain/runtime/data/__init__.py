"""The task's `datasets`, read through Ray Data."""
