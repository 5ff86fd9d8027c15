"""Records a sweep's trials in the journal, and gives each restored trial the reports that Tune has not seen."""

from collections.abc import Iterator

from ...run.arguments.spec import Spec
from ...run.history.rows import Row, read_lines, surviving
from ...run.journal.entries import Checkpoint, Trial, TrialStatus, TrialUpdate
from ...run.leases.heartbeat import read_heartbeat
from ...run.values import Json, merge
from .messages import Backlog, TrialStart
from .progress import Progress
from .run_writer import RunWriter
from .time_account import TimeAccount


class Sweeps:
    def __init__(self, writer: RunWriter, progress: Progress, time_account: TimeAccount) -> None:
        self._time_account = time_account
        self._writer = writer
        self._progress = progress
        self._starts: dict[str, TrialStart] = {}
        self._first_line_times: dict[int, float] = {}
        for trial, rows in surviving(self._noting_times(read_lines(writer.run))).items():
            progress.trial_reports[trial] = [row for row in rows if row.index]
        for record in writer.state.trials.values():
            progress.metric.look_in(record.metrics)

    async def seconds_spent(self) -> float:
        """How long trials have run, over all attempts."""

        def seconds_of(attempt: int, began: float) -> float:
            return max(float(read_heartbeat(self._writer.run.store, attempt).get("time", 0)) - began, 0)

        return await self._writer.in_order(lambda: sum(seconds_of(*one) for one in self._first_line_times.items()))

    async def start_trial(self, trial: str, start: TrialStart) -> None:
        self._starts[trial] = start
        known = self._writer.state.trials.get(trial)
        if not known or known.status == "errored" or (known.status == "running" and known.params != start.params):
            await self._record(trial, "running", start.params)

    async def backlog(self, trial: str) -> Backlog:
        seen = self._starts[trial].seen
        if self._writer.state.trials[trial].status == "finished":
            return Backlog(self._progress.trial_reports.get(trial, []), seen, finished=True)
        if self._must_copy(trial):
            return Backlog([], 0, finished=False)
        saved = own[-1].index if (own := self._writer.state.kept(trial)) else 0
        return Backlog(self._progress.reports_up_to(trial, saved), seen, finished=False)

    async def start_trainer(self, trial: str, spec: Spec) -> list[Row]:
        """A Tune function has called a trainer's `fit()`. Returns the reports up to the checkpoint that it resumes."""
        self._writer.trainer_specs[trial] = spec
        kept = self._writer.state.kept(trial)
        return self._progress.reports_up_to(trial, kept[-1].index if kept else 0)

    async def end_trial(self, trial: str, error: str | None = None, stopped: bool = False) -> None:
        """Record that a trial finished or failed. A finished trial stays finished."""
        if not error:
            self._time_account.trial_ended(trial)
        known = self._writer.state.trials.get(trial)
        if known and known.status != "finished":
            await self._record(trial, "errored" if error else "finished", known.params, error, stopped=stopped)

    async def require_metric(self) -> None:
        """At the sweep's end. Raises if trials reported, but never the metric that ranks them."""
        if any(self._progress.trial_reports.values()):
            self._progress.metric.require()

    async def reset_trial(self, trial: str) -> None:
        """Forget the trial's checkpoints and metrics, so that it starts from zero."""
        self._progress.trial_reports.pop(trial, None)
        self._writer.add_start(trial, None)
        await self._record(trial, "running", self._writer.state.trials[trial].params, reset=True)

    async def hold_checkpoints(self, paths: set[str]) -> None:
        self._writer.held = paths

    def checkpoints_to_copy(self, trial: str) -> tuple[str | None, list[Checkpoint]]:
        """If population-based training told this trial to copy another: the copy's name, and where to start from."""
        start = self._starts.get(trial)
        if not (start and start.copies and self._must_copy(trial)):
            return None, []
        source, path = start.copies
        # If retention has dropped the chosen checkpoint, a newer one of the same trial does as well.
        return start.origin, sorted(self._writer.state.kept(source), key=lambda one: (one.path != path, -one.index))

    def _must_copy(self, trial: str) -> bool:
        start, own = self._starts[trial], self._writer.state.kept(trial)
        return start.copies is not None and not (own and own[-1].origin == start.origin)

    async def _record(
        self,
        trial: str,
        status: TrialStatus,
        params: Json,
        error: str | None = None,
        reset: bool = False,
        stopped: bool = False,
    ) -> None:
        rows = self._progress.trial_reports.get(trial, [])
        metrics: Json = {}
        for row in rows:
            metrics = merge(metrics, row.metrics)
        iterations = (rows[-1].index or 0) if rows else 0
        await self._writer.append(TrialUpdate(Trial(trial, status, params, metrics, iterations, error, stopped), reset))

    def _noting_times(self, lines: Iterator[Json]) -> Iterator[Json]:
        for line in lines:
            self._first_line_times.setdefault(line["attempt"], line["time"])
            yield line
