"""How each of our processes on the cluster reaches the storage and the task's log."""

from ...run.store import Access

ACCESS = Access(outage_timeout=900)
"""A job waits out a longer outage than an Airflow task does, because restarting a training costs more."""


def say(message: str) -> None:
    print(f"[xtrain] {message}\n", end="", flush=True)  # in one write, as other threads print too
