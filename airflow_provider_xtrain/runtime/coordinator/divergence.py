"""Notices a loss that stays NaN or infinite, records since when, and applies `on_nan`.

This sees each row as it comes, and can take a warning back. Whether a training has *ended* diverged is decided from
its whole history, by `lasting_divergence` in `run/losses.py`.
"""

from dataclasses import dataclass, field

from ...run.decisions.result import how_to_rewind
from ...run.errors import DivergedError
from ...run.history.rows import Row, require_finite_ending
from ...run.journal.entries import Diverged
from ...run.losses import relevance, watched
from .group import PerGroup, RankGroup
from .progress_log import ProgressLog
from .run_writer import RunWriter

IN_A_ROW = 3
"""So many steps with such a loss are a divergence. Fewer may be steps that mixed precision skipped."""
IN_A_ROW_AT_THE_END = 2


@dataclass
class _Losses:
    last_step: int = -1
    """The last step at which a group reported a loss."""

    not_finite: dict[str, list[int]] = field(default_factory=dict)
    """Maps each loss whose last value was NaN or infinite to the first steps since it was last finite."""


class Divergence:
    def __init__(self, writer: RunWriter, log: ProgressLog) -> None:
        self._writer = writer
        self._log = log
        self._losses = PerGroup(lambda _: _Losses())
        self._diverged = {trial: (since["metric"], since["step"]) for trial, since in writer.state.diverged.items()}
        self._relevance = 0
        """The highest relevance of any metric so far. Less relevant metrics are no sign of a divergence."""

    def workers_started(self, group: RankGroup) -> None:
        checkpoint = group.checkpoint
        if checkpoint and checkpoint.not_finite:
            self._losses[group].not_finite[checkpoint.not_finite] = [checkpoint.step]
            self._warn(group, f"it resumes from step {checkpoint.step}, where {checkpoint.not_finite} was not finite.")
        elif group.trial in self._diverged:
            self._clear(group.trial)

    def check(self, group: RankGroup, row: Row) -> None:
        losses = self._losses[group]
        for name, is_finite in watched(row.metrics).items():
            self._relevance = max(self._relevance, relevance(name))
            if relevance(name) == self._relevance:
                losses.last_step = row.step
            if is_finite:
                losses.not_finite.pop(name, None)
                continue
            steps = losses.not_finite.setdefault(name, [])
            if steps[-1:] != [row.step] and len(steps) < IN_A_ROW:
                steps.append(row.step)
        for name in list(losses.not_finite):
            if relevance(name) < self._relevance:
                del losses.not_finite[name]
        self._record(group, IN_A_ROW)
        if not losses.not_finite and group.trial in self._diverged:
            self._clear(group.trial)
            self._log.add(f"The metrics are finite again at step {row.step}.", group.trial)

    def not_finite_now(self, group: RankGroup) -> str:
        """Returns the name of such a loss, or "". A loss that was briefly NaN and is no longer reported is left out."""
        losses = self._losses[group]
        for name, steps in losses.not_finite.items():
            if len(steps) >= IN_A_ROW or steps[-1] >= losses.last_step:
                return name
        return ""

    async def training_ended(self, group: RankGroup) -> None:
        self._record(group, IN_A_ROW_AT_THE_END)
        name = self.not_finite_now(group)
        if name and group.trial not in self._diverged:
            self._log.add(f"WARNING: the last {name} was NaN or infinite.", group.trial)
        self.require_none(group)
        await self.require_finite_ending(group)

    async def require_finite_ending(self, group: RankGroup) -> None:
        """This does not apply to a trial, which only loses to the others if it diverges."""
        if self._writer.spec.on_nan != "warn" and self._losses[group].not_finite and not group.trial:
            await self._writer.in_order(self._writer.flush)
            await self._writer.in_order(lambda: require_finite_ending(self._writer.run))

    def require_none(self, group: RankGroup) -> None:
        if self._writer.spec.on_nan == "fail" and group.trial in self._diverged:
            name, step = self._diverged[group.trial]
            raise DivergedError(f"{name} has been NaN or infinite since step {step}, and on_nan is 'fail'.")

    def _record(self, group: RankGroup, in_a_row: int) -> None:
        for name, steps in self._losses[group].not_finite.items():
            if len(steps) >= in_a_row and group.trial not in self._diverged:
                self._diverged[group.trial] = name, steps[0]
                self._writer.append_later(Diverged(group.trial, name, steps[0]))
                self._warn(group, f"the training diverged at step {steps[0]}: {name} is NaN or infinite.")
                if self._writer.spec.on_nan == "fail":
                    group.save_requests.ask("diverged")  # a Loop then reports, which raises

    def _clear(self, trial: str) -> None:
        name, _ = self._diverged.pop(trial)
        self._writer.append_later(Diverged(trial, name, None))

    def _warn(self, group: RankGroup, line: str) -> None:
        if not group.trial:
            line += f" {how_to_rewind(self._writer.state, self._writer.run.uri)}"
        self._log.add(f"WARNING: {line}", group.trial)
