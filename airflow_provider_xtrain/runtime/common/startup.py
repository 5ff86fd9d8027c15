"""Importing Ray Train and torch spends a quarter of its time in garbage collections that find nothing."""

import gc
import json
import os

_USUAL = gc.get_threshold()


def defer_gc() -> None:
    gc.set_threshold(200_000)


def resume_gc() -> None:
    """Imports are over: collect as usual, but never look through what they made again."""
    gc.freeze()
    gc.set_threshold(*_USUAL)


def runtime_env() -> dict[str, str]:
    """Makes every process of the job defer_gc, unless the user has a hook of their own."""
    given = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    return {} if "worker_process_setup_hook" in given else {"worker_process_setup_hook": f"{__name__}.defer_gc"}
