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
        """Maps each trial whose resume has no verdict yet to its checkpoint's step, and the check."""

    async def begin(self, checkpoint: Checkpoint, earlier: list[Row], lost: list[Row]) -> None:
        """The rows are a trial's reports up to the checkpoint, and after it. A training's are read from its history."""
        self.end(checkpoint.trial)
        if not checkpoint.trial:
            with ignoring(XTrainError):  # there is then nothing to compare
                earlier, lost = await self._writer.in_order(lambda: self._read_history(checkpoint))
        earlier = list(filter(self._is_comparable, earlier))
        lost = list(filter(self._is_comparable, lost))
        check = ResumeCheck(earlier[-ROWS_FOR_NOISE:], lost, self._writer.spec.metric)
        self._checks[checkpoint.trial] = checkpoint.step, check

    def note_unloaded_checkpoint(self, trial: str) -> None:
        if trial in self._checks:
            _, check = self._checks[trial]
            check.has_started_over = True

    def check(self, row: Row) -> None:
        if row.trial not in self._checks or not self._is_comparable(row):
            return
        _, check = self._checks[row.trial]
        is_final = check.add(row)
        if is_final:
            self.end(row.trial)

    def end(self, trial: str) -> None:
        if trial not in self._checks:
            return
        step, check = self._checks.pop(trial)
        resume = {"from_step": step, **check.verdict()}
        if trial and resume["verdict"] == "nothing to compare":  # the usual verdict after a scheduler's pause
            return
        self._writer.append_later(ResumeChecked(trial, resume))
        line = describe_resume(resume)
        if resume["verdict"] in ("differs", "started over"):
            line = f"WARNING: {line}"
        self._log.add(line, trial)

    def _is_comparable(self, row: Row) -> bool:
        """A match of `checkpoint_glob` has its step from its name, and Accelerate numbers from 0 after a resume."""
        return not (self._writer.spec.checkpoint_glob and row.checkpoint)

    def _read_history(self, checkpoint: Checkpoint) -> tuple[list[Row], list[Row]]:
        self._writer.flush()
        return rows_around(self._writer.run, checkpoint.path, ROWS_FOR_NOISE)
