"""Waits for the training, and ends it sooner for a stop, `max_train_time` or `xtrain stop --finish`."""

import math
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass

from ...checkpoint.artifacts import artifacts_path
from ...run.failures.outcome import Outcome
from ...run.journal.entries import NO_TRIAL
from ...run.values import Json
from ..common.controller_files import ControllerFiles, ExitReport
from ..common.process import say
from ..coordinator.client import CoordinatorClient
from ..coordinator.commits import Commits
from ..coordinator.metrics import Metrics
from ..coordinator.stopping import Stopping
from ..worker.context import AttemptContext
from .watchdog import Watchdog

CANCEL_WAIT = 70.0
"""Seconds that cancelled workers get to upload their artifacts and end."""


@dataclass(frozen=True)
class Ending:
    work: Future[ExitReport]
    context: AttemptContext
    coordinator: CoordinatorClient
    watchdog: Watchdog
    files: ControllerFiles

    def wait(self, stop: threading.Event) -> Json | Outcome:
        result = self._wait(stop)
        if self.context.spec.ray_script and not self.work.done():  # its folder is uploaded as it ends
            self._cancel(math.inf)
        return result

    def _wait(self, stop: threading.Event) -> Json | Outcome:
        while not self.work.done():
            if stop.is_set():
                self._save()
                return Outcome("stopped", "the training's controller was told to stop")
            outcome = self.watchdog.check()
            if outcome:
                return outcome
            reason = self._reason_to_finish()
            if reason:
                return self._finish(reason)
            wait([self.work], timeout=0.5)
        return self.work.result().result

    def _reason_to_finish(self) -> str | None:
        seconds = self.watchdog.train_time
        limit = self.context.spec.max_train_time
        if seconds is None:
            return None
        if limit and seconds >= limit:
            return f"it has trained for {limit:g} s (max_train_time)"
        if self.files.finish.exists():
            return "`xtrain stop --finish` asked for it"
        return None

    def _finish(self, reason: str) -> Json | Outcome:
        """Ends the training as a success. The driver adds the checkpoints to the result."""
        say(f"Ending the training early: {reason}.")
        self._save()
        was_asked = self.files.finish.exists()
        divergence = None if was_asked else self.coordinator.call(Metrics.divergence_at_early_end)
        self._cancel(CANCEL_WAIT if self.watchdog.has_workers else 0)
        ended = self.work.result().result if self.work.done() else None
        if ended is not None and (not isinstance(ended, Outcome) or ended.permanent):  # it ended by itself meanwhile
            return ended
        if divergence:
            return divergence
        if not self.coordinator.call(Commits.kept, NO_TRIAL):
            return Outcome("stopped", f"{reason}, and it has no checkpoint to finish with")
        spec = self.context.spec
        result: Json = {"ended_early": True}
        if (spec.keeps_artifacts and ended is not None) or spec.keeps_program_folder:
            result["artifacts"] = artifacts_path(self.context.attempt)
        return result

    def _cancel(self, timeout: float) -> None:
        self.files.cancel.touch()
        give_up = time.monotonic() + timeout
        while not wait([self.work], timeout=0.5).done and time.monotonic() < give_up:
            self.watchdog.check_while_stopping()

    def _save(self) -> None:
        saved = self.coordinator.submit(Stopping.save_before_stop, self.context.spec.stop_timeout)
        while not wait([saved], timeout=0.5).done:
            self.watchdog.check_while_stopping()
