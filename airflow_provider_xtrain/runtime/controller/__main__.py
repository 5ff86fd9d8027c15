"""The controller process. One thread runs the training or the sweep, and the main thread runs the watchdog."""

import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray

from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ...run.values import Json
from ..common import startup
from ..common.exit_report import FINISH_FILE, PHASE_FILE, TIME_FILE, ExitReport, write_phase, write_time_spent
from ..common.nodes import alive_nodes, run_on_nodes
from ..common.process import ACCESS
from ..common.scratch import scratch_root
from ..common.script_folders import remove_job_files
from ..common.user_code import prepare_for_user_code
from ..connection import connect, runtime_env_for
from ..coordinator.client import CoordinatorClient
from ..coordinator.commits import Commits
from ..coordinator.rendezvous import Rendezvous
from ..program.process import KILLED, ProgramSetup, run_program
from ..ray_compat import names
from ..worker.context import AttemptContext
from .ending import Ending
from .watchdog import Watchdog

LOG_DELAY = 0.6
"""Ray forwards what workers print with about this lag."""


def run_job(run_uri: str, attempt: int, stop: threading.Event, phase_file: Path) -> ExitReport:
    startup.defer_gc()
    run = Run(run_uri, ACCESS)
    spec = run.journal.state.spec
    assert spec is not None
    runtime_env = runtime_env_for(spec, run_uri, attempt, {})
    connect(runtime_env)
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # ray.init has set its own
    name = f"coordinator-{uuid.uuid4().hex}"
    coordinator = CoordinatorClient.start(run_uri, attempt, name)  # first, so that it starts during our imports
    names.require(names.CORE)
    context = AttemptContext.of(run, attempt, coordinator)
    time_file = phase_file.with_name(TIME_FILE)
    watchdog = Watchdog(spec, coordinator, partial(write_phase, phase_file), partial(write_time_spent, time_file))
    cancel_file = phase_file.with_name(f"cancel-{os.getpid()}")
    if spec.ray_script:
        setup = ProgramSetup(run_uri, attempt, name, runtime_env, str(cancel_file))
        work = _in_thread(lambda: run_program(run, spec, setup))
    else:
        work = _in_thread(lambda: _train(run, context, cancel_file))
    ending = Ending(work, context, coordinator, watchdog, phase_file.with_name(FINISH_FILE), cancel_file)
    try:
        result = ending.wait(stop)
        coordinator.call(Commits.close, clean_up=work.done() and not isinstance(result, Outcome))
        watchdog.check()
        _remove_scratch_on_other_nodes(context)
    except ray.exceptions.RayActorError as error:
        death = Outcome("crashed", "the job's coordinator died", str(error), step=watchdog.step)
        return ExitReport(death, crashed=True)
    finally:
        _cancel_resource_requests(watchdog)
    if isinstance(result, Outcome) and result.step is None:
        result = replace(result, step=watchdog.step)
    program_crashed = bool(spec.ray_script) and isinstance(result, Outcome) and result.message.startswith(KILLED)
    return ExitReport(result, crashed=program_crashed)


def _train(run: Run, context: AttemptContext, cancel_file: Path) -> Json | Outcome:
    """Runs the training or the sweep. It imports only the library that is needed, as each takes seconds."""
    if context.spec.num_workers:
        names.require(names.TRAIN)
    if context.spec.sweep:
        names.require(names.TUNE)
        from ..tune.from_arguments import run_sweep_of_task

        return run_sweep_of_task(run, context, context.spec.sweep)
    from ..train.run import run_training

    return run_training(run, context, cancel_file)


def _cancel_resource_requests(watchdog: Watchdog) -> None:
    """Cancels the requests of unfinished trainings, whose nodes the autoscaler would keep for three more minutes."""
    for controller in watchdog.controllers.values():
        from ..ray_compat.train import cancel_resource_request

        cancel_resource_request(controller.run_id)


def _remove_scratch_on_other_nodes(context: AttemptContext) -> None:
    """Removes the job's files from the workers' nodes. The driver removes those on this node."""
    used = context.coordinator.call(Rendezvous.nodes_used) - {ray.get_runtime_context().get_node_id()}
    if not used:
        return
    alive = used & alive_nodes()
    arguments = context.run_id, context.attempt, [scratch_root()]
    run_on_nodes(remove_job_files, [(node, arguments) for node in alive], timeout=15)


def _in_thread(work: Callable[[], Json | Outcome]) -> Future[Json | Outcome]:
    future: Future[Json | Outcome] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # the user's module may call sys.exit() as it is imported
            future.set_result(Outcome.of(error))

    threading.Thread(target=run, daemon=True, name="xtrain-work").start()
    return future


def _exit_with_the_driver(pipe: int) -> None:
    """The driver holds the other end of our standard input, so the read returns when the driver dies."""
    os.read(pipe, 1)
    os._exit(1)


def main(run_uri: str, attempt: int, report_file: Path) -> None:
    threading.Thread(target=_exit_with_the_driver, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        prepare_for_user_code(run_uri, attempt)
        report = run_job(run_uri, attempt, threading.Event(), report_file.with_name(PHASE_FILE))
    except Exception as error:
        outcome = Outcome.of(error)
        if outcome.cause == "user_error":
            outcome = replace(outcome, cause="crashed")
        report = ExitReport(outcome, crashed=True)
    report.write(report_file)
    time.sleep(LOG_DELAY)
    sys.stdout.flush()
    os._exit(0)  # the work thread may be blocked. Ray frees all that the job held when this process ends.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
