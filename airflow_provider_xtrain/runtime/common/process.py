"""How each of our processes on the cluster reaches the storage and the task's log."""

import ctypes
import signal
import sys

from ...run.store import Access

_PR_SET_PDEATHSIG = 1

ACCESS = Access(outage_timeout=900)
"""A job waits out a longer outage than an Airflow task does, because restarting a training costs more."""


def end_with_the_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def say(message: str) -> None:
    print(f"[xtrain] {message}\n", end="", flush=True)  # in one write, as other threads print too
