"""How each of our processes on the cluster reaches the storage and the task's log."""

from ...run.store import Access

ACCESS = Access(outage_timeout=900)
"""A job waits out a longer outage than Airflow does: a try is cheap, and a restart is not."""


def say(message: str) -> None:
    print(f"[xtrain] {message}\n", end="", flush=True)  # in one write, as other threads print too
