"""One attempt on the real journal, with the coordinator on a thread and the user's code on the caller's."""

import asyncio
import logging
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..checkpoint.retention import training_result
from ..launch.request import JobRequest
from ..run.decisions.result import record_outcome
from ..run.errors import XTrainError
from ..run.failures.left_out import explain_missing_file
from ..run.failures.outcome import Outcome
from ..run.journal.entries import NO_TRIAL, Finished
from ..run.journal.folder import Run
from ..run.logs import ignoring
from ..runtime.common.process import say
from ..runtime.common.script_folders import remove_job_files
from ..runtime.coordinator.commits import Commits
from ..runtime.coordinator.coordinator import Coordinator
from ..runtime.coordinator.messages import RankInfo
from ..runtime.coordinator.progress import Progress
from ..runtime.coordinator.rendezvous import Rendezvous
from ..runtime.coordinator.resume import Resume
from ..runtime.worker.context import AttemptContext
from ..runtime.worker.session import WorkerSession
from .user_code import Function, run_user_code

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
NewSession = Callable[[AttemptContext, RankInfo, str], WorkerSession]


class _LocalCoordinator:
    def __init__(self, run_uri: str, attempt: int) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True, name="xtrain-coordinator")
        self._thread.start()
        self._coordinator = Coordinator(run_uri, attempt)

    def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        work = self._coordinator.call(method, *args, **kwargs)
        answer: T = asyncio.run_coroutine_threadsafe(work, self._loop).result()
        return answer

    def show_log(self) -> None:
        for line in self.call(Progress.poll, []).log_lines:
            say(line)

    def close(self) -> None:
        """Stop the loop a little later, so that a `Loop`'s waiting poll for save requests is still answered."""
        self._loop.call_soon_threadsafe(self._loop.call_later, 2, self._loop.stop)


def run_attempt(
    run: Run, request: JobRequest, function: Function | None, new_session: NewSession = WorkerSession
) -> None:
    """Run the newest attempt, which has been claimed. What the user's code raises is recorded, and raised again."""
    number = len(run.journal.state.attempts)
    coordinator = _LocalCoordinator(run.uri, number)
    context = AttemptContext.of(run, number, coordinator)
    scratch = context.open_job_scratch()
    try:
        with _showing_progress(coordinator):
            while not _train(context, request, function, new_session):
                pass
            coordinator.call(Commits.close, True)
        _, last_row = coordinator.call(Rendezvous.remove_workers, NO_TRIAL)
        run.journal.append_as(number, lambda now: Finished(training_result(now, last_row)))
    except BaseException as error:
        failure, last_row = coordinator.call(Rendezvous.remove_workers, NO_TRIAL)
        with ignoring(XTrainError):
            coordinator.call(Commits.close, False)
        if isinstance(error, KeyboardInterrupt):
            failure = Outcome("stopped", "it was interrupted")
        outcome = failure or Outcome.of(error)
        step = last_row.step if last_row else None
        record_outcome(run, number, replace(outcome, step=step))
        recorded = run.journal.state.attempts[number - 1].outcome
        explanation = recorded and explain_missing_file(recorded, request.left_out)
        if explanation:
            say(explanation)
        raise
    finally:
        coordinator.close()
        scratch.release()
        remove_job_files(context.run_id, number)


def _train(context: AttemptContext, request: JobRequest, function: Function | None, new_session: NewSession) -> bool:
    """Run the user's code once. Returns False if its checkpoint was found damaged, and there is an older one."""
    session = new_session(context, RankInfo(NO_TRIAL, uuid.uuid4().hex), "local")
    try:
        run_user_code(session, request, function)
    except BaseException as error:
        if context.coordinator.call(Resume.falls_back, NO_TRIAL):
            log.debug("The code runs again, from an older checkpoint: %r", error)
            return False
        raise
    finally:
        session.close()
    return True


@contextmanager
def _showing_progress(coordinator: _LocalCoordinator) -> Iterator[None]:
    def show() -> None:
        while not ended.wait(0.2):
            coordinator.show_log()

    ended = threading.Event()
    thread = threading.Thread(target=show, daemon=True, name="xtrain-log")
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        coordinator.show_log()
