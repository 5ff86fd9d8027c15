"""Checks each resume against the steps that were lost, and records the verdict in the journal and the log."""

from ...run.errors import XTrainError
from ...run.history.resume_check import ROWS_FOR_NOISE, ResumeCheck, describe_resume
from ...run.history.rows import Row, rows_around
from ...run.journal.entries import Checkpoint, ResumeChecked
from ...run.logs import ignoring
from .progress_log import ProgressLog
from .run_writer import RunWriter


class Verdicts:
    def __init__(self, writer: RunWriter, log: ProgressLog) -> None:
        self._writer = writer
        self._log = log
        self._checks: dict[str, tuple[int, ResumeCheck]] = {}
        """For each trial whose resume has no verdict yet: the checkpoint's step, and the check."""

    async def begin(self, checkpoint: Checkpoint, trial_reports: list[Row]) -> None:
        """`trial_reports` has a trial's rows so far, with the lost ones. A training's are read from its history."""
        self.end(checkpoint.trial)
        earlier = [row for row in trial_reports if (row.index or 0) <= checkpoint.index]
        lost = trial_reports[len(earlier) :]
        if not checkpoint.trial:
            with ignoring(XTrainError):  # there is then nothing to compare
                earlier, lost = await self._writer.in_order(lambda: self._read_history(checkpoint))
        earlier = list(filter(self._is_comparable, earlier))
        lost = list(filter(self._is_comparable, lost))
        check = ResumeCheck(earlier[-ROWS_FOR_NOISE:], lost, self._writer.spec.metric)
        self._checks[checkpoint.trial] = checkpoint.step, check

    def note_unloaded_checkpoint(self, trial: str) -> None:
        if trial in self._checks:
            self._checks[trial][1].has_started_over = True

    def look_at(self, row: Row) -> None:
        if row.trial in self._checks and self._is_comparable(row) and self._checks[row.trial][1].add(row):
            self.end(row.trial)

    def end(self, trial: str) -> None:
        if trial not in self._checks:
            return
        step, check = self._checks.pop(trial)
        resume = {"from_step": step, **check.verdict()}
        if trial and resume["verdict"] == "nothing to compare":  # as whenever a scheduler has paused it
            return
        self._writer.append_later(ResumeChecked(trial, resume))
        is_wrong = resume["verdict"] in ("differs", "started over")
        self._log.add(f"{'WARNING: ' if is_wrong else ''}{describe_resume(resume)}", trial)

    def _is_comparable(self, row: Row) -> bool:
        """A match of `checkpoint_glob` has its step from its name, and Accelerate numbers from 0 after a resume."""
        return not (self._writer.spec.checkpoint_glob and row.checkpoint)

    def _read_history(self, checkpoint: Checkpoint) -> tuple[list[Row], list[Row]]:
        self._writer.flush()
        return rows_around(self._writer.run, checkpoint.path, ROWS_FOR_NOISE)
