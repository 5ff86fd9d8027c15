"""Puts off garbage collection while a process imports Ray Train and torch, where it takes a quarter of the time."""

import gc
import json
import os

_USUAL = gc.get_threshold()


def defer_gc() -> None:
    gc.set_threshold(200_000)


def resume_gc() -> None:
    """After the imports: collect as usual, but never scan the objects that exist now."""
    gc.freeze()
    gc.set_threshold(*_USUAL)


def runtime_env() -> dict[str, str]:
    """Makes every process of the job call `defer_gc`, unless the user has set a hook of their own."""
    given = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    return {} if "worker_process_setup_hook" in given else {"worker_process_setup_hook": f"{__name__}.defer_gc"}
