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
from pathlib import Path

import ray

from ...checkpoint.ref import check_warm_start
from ...run.failures.outcome import Outcome
from ...run.journal.folder import Run
from ..common import startup
from ..common.controller_files import ControllerFiles, ExitReport, write_value
from ..common.nodes import alive_nodes, run_on_nodes
from ..common.process import ACCESS
from ..common.scratch import scratch_root
from ..common.script_folders import remove_job_files
from ..common.user_code import check_program, prepare_for_user_code
from ..connection import connect, runtime_env_for
from ..coordinator.client import CoordinatorClient
from ..coordinator.commits import Commits
from ..coordinator.rendezvous import Rendezvous
from ..program.process import ProgramSetup, run_program
from ..ray_compat import names
from ..worker.context import AttemptContext
from ..worker.inputs import check_inputs
from .ending import Ending
from .watchdog import Watchdog

LOG_DELAY = 0.6
"""Ray forwards what workers print with about this lag."""


def run_job(run_uri: str, attempt: int, files: ControllerFiles) -> ExitReport:
    startup.defer_gc()
    run = Run(run_uri, ACCESS)
    spec = run.journal.state.spec
    assert spec is not None
    runtime_env = runtime_env_for(spec, run_uri, attempt, {})
    connect(runtime_env)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # ray.init has set its own
    name = f"coordinator-{uuid.uuid4().hex}"
    coordinator = CoordinatorClient.start(run_uri, attempt, name)  # first, so that it starts during our imports
    names.require(names.CORE)
    context = AttemptContext.of(run, attempt, coordinator)
    watchdog = Watchdog(spec, coordinator, files.status)
    setup = ProgramSetup(run_uri, attempt, name, runtime_env, str(files.folder))
    work = _in_thread(lambda: _work(run, context, setup))
    ending = Ending(work, context, coordinator, watchdog, files)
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
    return ExitReport(result, crashed=work.done() and work.result().crashed)


def _work(run: Run, context: AttemptContext, setup: ProgramSetup) -> ExitReport:
    """Bad input fails before any GPU is taken. Only the library that is needed is imported, as each takes seconds."""
    spec = context.spec
    check_program(spec)
    check_inputs(spec)
    if not run.journal.state.has_work:
        check_warm_start(spec, ACCESS)
    if spec.ray_script:
        return run_program(run, spec, setup)
    if spec.num_workers:
        names.require(names.TRAIN)
    if spec.sweep:
        names.require(names.TUNE)
        from ..tune.from_arguments import run_sweep_of_task

        return ExitReport(run_sweep_of_task(run, context, spec.sweep))
    from ..train.run import run_training

    return ExitReport(run_training(run, context, setup.files.cancel))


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


def _in_thread(work: Callable[[], ExitReport]) -> Future[ExitReport]:
    future: Future[ExitReport] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # the user's module may call sys.exit() as it is imported
            future.set_result(ExitReport(Outcome.of(error)))

    threading.Thread(target=run, daemon=True, name="xtrain-work").start()
    return future


def _exit_with_the_driver(pipe: int) -> None:
    """The driver holds the other end of our standard input, so the read returns when the driver dies."""
    os.read(pipe, 1)
    os._exit(1)


def main(run_uri: str, attempt: int, files: ControllerFiles) -> None:
    threading.Thread(target=_exit_with_the_driver, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        prepare_for_user_code(run_uri, attempt)
        report = run_job(run_uri, attempt, files)
    except Exception as error:
        outcome = Outcome.of(error)
        if outcome.cause == "user_error":
            outcome = replace(outcome, cause="crashed")
        report = ExitReport(outcome, crashed=True)
    write_value(files.exit_report, report)
    time.sleep(LOG_DELAY)
    sys.stdout.flush()
    os._exit(0)  # the work thread may be blocked. Ray frees all that the job held when this process ends.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), ControllerFiles(Path(sys.argv[3])))
