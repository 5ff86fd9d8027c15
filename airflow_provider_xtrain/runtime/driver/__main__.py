"""The Ray job's entry point. It runs the controller as a child process, and records how the attempt ended.

It also uploads the job's output, writes the heartbeat, and kills the controller once the attempt is fenced. It imports
neither Ray nor the user's code, so no crash in those can keep it from recording the outcome.
"""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ...checkpoint.retention import early_result
from ...run.decisions.result import record_failure, record_outcome
from ...run.errors import CredentialsError, FencedError, XTrainError
from ...run.failures.outcome import NO_CREDENTIALS_EXIT_CODE, NO_STORAGE_EXIT_CODE, STOPPED_THROUGH_RAY, Outcome
from ...run.history.chunks import Chunks, flush_interval
from ...run.history.time_spent import TimeSpent, total_of
from ...run.journal.entries import Finished
from ...run.journal.folder import Run, attempt_path
from ...run.journal.state import State
from ...run.leases.heartbeat import is_fresh, read_heartbeat
from ...run.leases.pod_status import explain_by_lost_pod
from ...run.leases.secrets import delete_secrets, read_secrets
from ...run.logs import ignoring, use_log_level_of_environment
from ...run.store import Access
from ...run.values import Json
from ..common.controller_files import ControllerFiles, ExitReport, read_value
from ..common.process import ACCESS
from ..common.scratch import Scratch, job_scratch_name
from ..common.script_folders import remove_job_files
from .monitor import StorageMonitor
from .output import Output

LOG_OUTAGE_TIMEOUT = 30.0
"""The result waits for the log's last chunk, so this is short. A chunk that fails is tried again later."""
STOP_GRACE = 30.0
"""Seconds that a stopping controller gets after its last sign that it is still waiting for a save."""
FENCED_EXIT_CODE = 75


class Driver:
    def __init__(self, run: Run, attempt: int) -> None:
        self._run = run
        self._attempt = attempt
        log_store = Access(outage_timeout=LOG_OUTAGE_TIMEOUT).open(run.uri)
        self._output = Output(Chunks(log_store, attempt, "log"))
        self._monitor = StorageMonitor(run, attempt)
        self._job_scratch = Scratch(job_scratch_name(run.journal.state.run_id, attempt))
        # Not inside the job's folder, which another node removes too if both share their TMPDIR.
        self._scratch = Scratch(run.journal.state.attempts[attempt - 1].job_id)
        self._controllers = [ControllerFiles(self._scratch.path / "0")]
        """The files of each start of the controller. All but the last have crashed."""
        self._age_at_start = max(time.time() - run.journal.state.attempts[attempt - 1].started, 0)
        self._stop: Outcome | None = None
        self._fatal: XTrainError | None = None
        """Why the job must end at once, and can record nothing."""

    def run(self) -> int:
        signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop(STOPPED_THROUGH_RAY))
        _repeat_in_thread(self._poll_storage, lambda: self._monitor.pause)
        _repeat_in_thread(self._output.flush, self._flush_pause)
        try:
            read_secrets(self._run.store, self._attempt)  # to mask them
            result = self._train()
            delete_secrets(self._run, self._attempt)
            spent = self._time_spent()
            if isinstance(result, Outcome):
                spent = spent.interrupted()
            self._output.say(f"This attempt's time was {spent.describe()}.")
            lost = self._output.finish()
            with ignoring(XTrainError):
                self._monitor.write_heartbeat(self._output.chunks_written, spent, log_bytes_lost=lost)
            if isinstance(result, Outcome):
                record_outcome(self._run, self._attempt, explain_by_lost_pod(self._run.store, self._attempt, result))
                return 1
            self._run.journal.append_as(self._attempt, lambda state: Finished(_with_checkpoints(result, state)))
        except FencedError as error:
            delete_secrets(self._run, self._attempt)
            self._output.say(f"{error} Exiting.")
            self._output.finish()
            return FENCED_EXIT_CODE
        except CredentialsError as error:
            self._output.say(str(error).replace("\n", " "))
            return NO_CREDENTIALS_EXIT_CODE
        finally:
            remove_job_files(self._run.journal.state.run_id, self._attempt)
            self._scratch.close()
        return 0

    def _train(self) -> Json | Outcome:
        """Returns the result, or why there is none. The controller is started again if it dies."""
        while True:
            report = self._run_controller()
            max_failures = self._run.journal.state.claimed_spec.max_failures
            if self._fatal:
                raise self._fatal
            outcome = report.result
            if not isinstance(outcome, Outcome):
                return outcome
            if self._stop:
                return replace(self._stop, step=outcome.step)
            if not report.crashed:
                return outcome
            decision = record_failure(self._run, self._attempt, outcome, max_failures)
            if decision.action != "restart":
                return outcome
            self._output.say(f"Restarting: {outcome.headline()}.")
            self._controllers.append(ControllerFiles(self._scratch.path / str(len(self._controllers))))

    def _run_controller(self) -> ExitReport:
        files = self._controllers[-1]
        files.folder.mkdir()
        module = "airflow_provider_xtrain.runtime.controller"
        command = [sys.executable, "-m", module, self._run.uri, str(self._attempt), str(files.folder)]
        # The child reads its standard input to learn that we died.
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        reader = threading.Thread(target=self._output.follow, args=(child.stdout,), daemon=True)
        reader.start()
        kill_at = None
        while child.poll() is None:
            if self._stop and kill_at is None:
                self._output.say(f"Stopping: {self._stop.message}.")
                child.terminate()
                kill_at = time.monotonic() + STOP_GRACE
            is_overdue = kill_at is not None and time.monotonic() > kill_at
            if self._fatal or (is_overdue and files.status_age() > STOP_GRACE):
                child.kill()
            time.sleep(0.05)
        reader.join(2)  # a grandchild may hold the pipe open
        message = f"the training's controller died with exit code {child.returncode}"
        return read_value(files.exit_report) or ExitReport(Outcome("crashed", message), crashed=True)

    def _poll_storage(self) -> None:
        files = self._controllers[-1]
        status = files.read_status()
        phase = {"phase": "stopping"} if self._stop else {"phase": status.phase, "phase_detail": status.phase_detail}
        try:
            reason = self._monitor.poll(self._output.chunks_written, phase, self._time_spent())
            if reason:
                self._ask_to_stop(reason)
            if self._run.journal.state.attempts[self._attempt - 1].finish_requested:
                files.finish.touch()  # if the controller has no folder yet, the next poll asks it
        except (FencedError, CredentialsError) as error:
            self._fatal = error

    def _time_spent(self) -> TimeSpent:
        *crashed, current = (files.read_status().time_spent for files in self._controllers)
        counted = total_of([*(spent.interrupted() for spent in crashed), current])
        rest = max(self._age_at_start + self._monitor.age - counted.total, 0)
        return replace(counted, starting=counted.starting + rest)

    def _ask_to_stop(self, reason: Outcome) -> None:
        self._stop = self._stop or reason

    def _flush_pause(self) -> float:
        return 0 if self._output.is_behind else flush_interval(self._monitor.age)


def _repeat_in_thread(work: Callable[[], None], pause: Callable[[], float]) -> None:
    def repeat() -> None:
        while True:
            with ignoring(Exception):  # if the storage stays down, the training fails at its next commit and says so
                work()
            since = time.monotonic()
            while time.monotonic() - since < pause():
                time.sleep(0.1)

    threading.Thread(target=repeat, daemon=True).start()


def _with_checkpoints(result: Json, state: State) -> Json:
    """Completes the result of an early end. The controller cannot, as workers may commit until it has exited."""
    if result.get("ended_early"):
        return early_result(state) | result
    return result


def main(run_uri: str, attempt: int) -> int:
    use_log_level_of_environment()
    try:
        Run(run_uri, Access(outage_timeout=120)).exists()  # a wrong endpoint should fail sooner than an outage
        run = Run(run_uri, ACCESS)
        found = len(run.journal.read().attempts) >= attempt
    except XTrainError as error:
        print(f"The cluster cannot reach the storage. {error}".replace("\n", " "))
        if isinstance(error, CredentialsError):
            return NO_CREDENTIALS_EXIT_CODE
        return NO_STORAGE_EXIT_CODE if isinstance(error, ValueError) else 1
    if not found:
        print(
            f"The cluster cannot see {run_uri}, where Airflow wrote this run. `storage` must be the same place "
            "for Airflow and every Ray node: use S3, or a folder that all of them mount at this path."
        )
        return NO_STORAGE_EXIT_CODE
    if not run.journal.state.is_live(attempt):
        print(f"Attempt {attempt} ended before its job could start.")
        return FENCED_EXIT_CODE
    # KubeRay starts a RayJob again after Kueue has preempted it. That job would overwrite the first one's files.
    if not run.store.is_first_to_create(attempt_path(attempt, "started")):
        print(f"Attempt {attempt} has been started before. A retry of its task resumes the training.")
        while run.journal.read().is_live(attempt) and is_fresh(read_heartbeat(run.store, attempt)):
            time.sleep(2)  # the first job may still be saving, and an outcome would fence it
        record_outcome(run, attempt, Outcome("preempted", "its cluster was taken away, and its job started again"))
        return FENCED_EXIT_CODE
    return Driver(run, attempt).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
