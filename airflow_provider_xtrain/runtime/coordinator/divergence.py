"""Notices a loss that stays NaN or infinite, records since when, and applies `on_nan`."""

from ...run.decisions.result import how_to_rewind
from ...run.errors import DivergedError
from ...run.history.rows import Row, require_finite_ending
from ...run.journal.entries import Diverged
from ...run.losses import relevance, watched
from .group import RankGroup
from .progress_log import ProgressLog
from .run_writer import RunWriter

IN_A_ROW = 3
"""So many steps with such a loss are a divergence. Fewer may be steps that mixed precision skipped."""
IN_A_ROW_AT_THE_END = 2


def not_finite_now(group: RankGroup) -> str:
    """The name of such a loss, or "". One that was NaN at an earlier step, and has not been reported since, is none."""
    losses = group.steps_not_finite.items()
    return next((name for name, steps in losses if len(steps) >= IN_A_ROW or steps[-1] >= group.last_loss_step), "")


class Divergence:
    def __init__(self, writer: RunWriter, log: ProgressLog) -> None:
        self._writer, self._log = writer, log
        self._since = {trial: (one["metric"], one["step"]) for trial, one in writer.state.diverged.items()}
        self._relevance = 0
        """Of the most relevant metrics so far. Rows without any of those say nothing."""

    def workers_started(self, group: RankGroup) -> None:
        if (checkpoint := group.checkpoint) and checkpoint.not_finite:
            group.steps_not_finite[checkpoint.not_finite] = [checkpoint.step]
            self._warn(group, f"it resumes from step {checkpoint.step}, where {checkpoint.not_finite} was not finite.")
        else:
            self._clear(group)

    def look_at(self, group: RankGroup, row: Row) -> None:
        for name, is_finite in watched(row.metrics).items():
            self._relevance = max(self._relevance, relevance(name))
            if relevance(name) == self._relevance:
                group.last_loss_step = row.step
            if is_finite:
                group.steps_not_finite.pop(name, None)
            elif row.step not in (steps := group.steps_not_finite.setdefault(name, []))[-1:] and len(steps) < IN_A_ROW:
                steps.append(row.step)
        group.steps_not_finite = {
            name: steps for name, steps in group.steps_not_finite.items() if relevance(name) >= self._relevance
        }
        self._record(group, IN_A_ROW)
        if not group.steps_not_finite and self._clear(group):
            self._log.add(f"The metrics are finite again at step {row.step}.", group.trial)

    async def training_ended(self, group: RankGroup) -> None:
        self._record(group, IN_A_ROW_AT_THE_END)
        if (name := not_finite_now(group)) and group.trial not in self._since:
            self._log.add(f"WARNING: the last {name} was NaN or infinite.", group.trial)
        self.require_none(group)
        await self.require_finite_ending(group)

    async def require_finite_ending(self, group: RankGroup) -> None:
        """A trial that diverges only loses to the others."""
        if self._writer.spec.on_nan != "warn" and group.steps_not_finite and not group.trial:
            await self._writer.in_order(self._writer.flush)
            await self._writer.in_order(lambda: require_finite_ending(self._writer.run))

    def require_none(self, group: RankGroup) -> None:
        if self._writer.spec.on_nan == "fail" and (since := self._since.get(group.trial)):
            raise DivergedError(f"{since[0]} has been NaN or infinite since step {since[1]}, and on_nan is 'fail'.")

    def _record(self, group: RankGroup, in_a_row: int) -> None:
        for name, steps in group.steps_not_finite.items():
            if len(steps) >= in_a_row and group.trial not in self._since:
                self._since[group.trial] = name, steps[0]
                self._writer.append_later(Diverged(group.trial, name, steps[0]))
                self._warn(group, f"the training diverged at step {steps[0]}: {name} is NaN or infinite.")
                if self._writer.spec.on_nan == "fail":
                    group.request_save("diverged")  # a Loop then reports, which raises

    def _clear(self, group: RankGroup) -> bool:
        if since := self._since.pop(group.trial, None):
            self._writer.append_later(Diverged(group.trial, since[0], None))
        return since is not None

    def _warn(self, group: RankGroup, line: str) -> None:
        advice = "" if group.trial else f" {how_to_rewind(self._writer.state, self._writer.run.uri)}"
        self._log.add(f"WARNING: {line}{advice}", group.trial)
