"""The process that trains, under the driver. One thread runs the training or the sweep, and the main one watches."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ray

from ...run.folder import Run
from ...run.outcome import Outcome
from ...run.values import Json, encode
from ..common import startup
from ..common.process import ACCESS
from ..common.user_code import prepare_for_user_code
from ..coordinator.actor import Line
from ..coordinator.coordinator import Ledger
from ..coordinator.sweeps import SweepLedger
from ..worker.context import AttemptContext
from .watchdog import Watchdog

WIND_DOWN = 25.0
LOG_DELAY = 0.6
"""Ray forwards what workers print with about this lag."""


def run_job(run_uri: str, attempt: int, is_sweep: bool, stop: threading.Event) -> Json:
    """The last word for the driver: a `result` or an `outcome`."""
    startup.defer_gc()
    ray.init(logging_level="WARNING", runtime_env=startup.runtime_env())
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # ray.init has set its own
    # Opened before anything else, so that its process starts meanwhile.
    line = Line.open(SweepLedger if is_sweep else Ledger, run_uri, attempt)
    run = Run(run_uri, ACCESS)
    spec = run.journal.state.spec
    assert spec is not None
    brief = AttemptContext(run_uri, run.journal.state.run_id, attempt, spec, line, config=spec.config)
    watchdog = Watchdog(spec, line)
    work = _in_thread(lambda: _work(run, brief, watchdog.workers_wanted))
    try:
        result = _watch(work, watchdog, line, stop)
        line("close", work.done() and not isinstance(result, Outcome))
        watchdog.look()
    except ray.exceptions.RayActorError as error:
        return {"died": True, "ending": Outcome("crashed", "the job's ledger died", str(error), step=watchdog.step)}
    if isinstance(result, Outcome):
        return {"ending": result if result.step is not None else replace(result, step=watchdog.step)}
    return {"result": result}


def _work(run: Run, brief: AttemptContext, workers_wanted: Callable[[], None]) -> Json | Outcome:
    try:
        if brief.spec.sweep:
            from ..tune.sweep import run_sweep

            return run_sweep(run, brief, workers_wanted)
        from ..train.run import run_training

        return run_training(run, brief, workers_wanted)
    except BaseException as error:  # the user's module may call sys.exit() as it is imported
        return Outcome.of(error)


def _watch(work: Future[Json | Outcome], watchdog: Watchdog, line: Line, stop: threading.Event) -> Json | Outcome:
    while not work.done():
        if stop.is_set():
            line("wind_down", WIND_DOWN)
            return Outcome("stopped", "the training's controller was told to stop")
        if outcome := watchdog.look():
            return outcome
        wait([work], timeout=0.5)
    return work.result()


def _in_thread(work: Callable[[], Json | Outcome]) -> Future[Json | Outcome]:
    future: Future[Json | Outcome] = Future()
    threading.Thread(target=lambda: future.set_result(work()), daemon=True, name="xtrain-work").start()
    return future


def _die_with_the_driver(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def main(run_uri: str, attempt: int, is_sweep: bool, last_word: Path) -> None:
    threading.Thread(target=_die_with_the_driver, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    prepare_for_user_code()
    try:
        word = run_job(run_uri, attempt, is_sweep, threading.Event())
    except Exception as error:
        outcome = Outcome.of(error)
        word = {"died": True, "ending": replace(outcome, cause="crashed") if outcome.cause == "user_error" else outcome}
    last_word.write_bytes(encode(word))
    if trainers := sys.modules.get("airflow_provider_xtrain.runtime.ray_compat.train_controller"):
        with suppress(Exception):
            trainers.withdraw_requests()
    time.sleep(LOG_DELAY)
    sys.stdout.flush()
    os._exit(0)  # the work thread may be blocked. Ray frees all that the job held when this process ends.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "sweep", Path(sys.argv[4]))
