"""Records a sweep's trials in the journal, and gives each restored trial the reports that Tune has not seen."""

from collections import defaultdict
from collections.abc import Iterator

from ...run.arguments.spec import Spec
from ...run.history.rows import Row, read_lines, surviving
from ...run.journal.entries import Checkpoint, Trial, TrialStatus, TrialUpdate
from ...run.leases.heartbeat import read_heartbeat
from ...run.values import Json, merge
from .messages import Backlog, TrialStart
from .ranking_metric import RankingMetric
from .run_writer import RunWriter
from .time_account import TimeAccount


class Sweeps:
    def __init__(self, writer: RunWriter, ranking_metric: RankingMetric, time_account: TimeAccount) -> None:
        self._time_account = time_account
        self._writer = writer
        self._ranking_metric = ranking_metric
        self._reports: dict[str, list[Row]] = defaultdict(list)
        """Each trial's reports that were not lost."""
        self._starts: dict[str, TrialStart] = {}
        self._first_line_times: dict[int, float] = {}
        """When each earlier attempt wrote its first line to the history."""
        if writer.spec.sweep:
            self._restore()

    async def seconds_spent(self) -> float:
        """Returns how long trials have run in earlier attempts."""

        def add_up() -> float:
            seconds = 0.0
            for attempt, began in self._first_line_times.items():
                heartbeat = read_heartbeat(self._writer.run.store, attempt)
                seconds += max(float(heartbeat.get("time", 0)) - began, 0)
            return seconds

        return await self._writer.in_order(add_up)

    async def start_trial(self, trial: str, start: TrialStart) -> None:
        self._starts[trial] = start
        known = self._writer.state.trials.get(trial)
        if not known or known.status == "errored" or (known.status == "running" and known.params != start.params):
            await self._record(trial, "running", start.params)

    async def backlog(self, trial: str) -> Backlog:
        seen = self._starts[trial].seen
        if self._writer.state.trials[trial].status == "finished":
            return Backlog(self._reports[trial], seen, finished=True)
        if self._must_copy(trial):
            return Backlog([], 0, finished=False)
        return Backlog(self._saved_reports(trial), seen, finished=False)

    async def start_trainer(self, trial: str, spec: Spec) -> list[Row]:
        """A Tune function has called a trainer's `fit()`. Returns the reports up to the checkpoint that it resumes."""
        self._writer.add_trainer(trial, spec)
        return self._saved_reports(trial)

    async def end_trial(self, trial: str, error: str | None = None, stopped: bool = False) -> None:
        """Record that a trial finished or failed. A finished trial stays finished."""
        if not error:
            self._time_account.trial_ended(trial)
        known = self._writer.state.trials.get(trial)
        if known and known.status != "finished":
            status: TrialStatus = "errored" if error else "finished"
            await self._record(trial, status, known.params, error, stopped=stopped)

    async def require_metric(self) -> None:
        """Call this at the sweep's end. Raises if trials reported, but never the metric that ranks them."""
        if any(self._reports.values()):
            self._ranking_metric.require()

    async def reset_trial(self, trial: str) -> None:
        """Forget the trial's checkpoints and metrics, so that it starts from zero."""
        self._reports[trial] = []
        self._writer.add_start(trial, None)
        await self._record(trial, "running", self._writer.state.trials[trial].params, reset=True)

    async def hold_checkpoints(self, paths: set[str]) -> None:
        self._writer.hold(paths)

    def note_report(self, row: Row) -> None:
        self._reports[row.trial].append(row)

    def roll_back(self, trial: str, checkpoint: Checkpoint | None) -> tuple[list[Row], list[Row]]:
        """Workers have started from this checkpoint. Returns the trial's reports that stay, and those that are lost."""
        reports = self._reports[trial]
        earlier = []
        if checkpoint and checkpoint.trial == trial:
            earlier = self._reports_up_to(checkpoint)
        self._reports[trial] = list(earlier)
        return earlier, reports[len(earlier) :]

    def checkpoints_to_copy(self, trial: str) -> tuple[str | None, list[Checkpoint]]:
        """Returns the `origin` and the candidates of a trial that population-based training told to copy another."""
        start = self._starts.get(trial)
        if not (start and start.copies and self._must_copy(trial)):
            return None, []
        source, path = start.copies
        # If retention has dropped the chosen checkpoint, a newer one of the same trial does as well.
        kept = self._writer.state.kept(source)
        return start.origin, sorted(kept, key=lambda checkpoint: (checkpoint.path != path, -checkpoint.index))

    def _saved_reports(self, trial: str) -> list[Row]:
        kept = self._writer.state.kept(trial)
        return self._reports_up_to(kept[-1]) if kept else []

    def _reports_up_to(self, checkpoint: Checkpoint) -> list[Row]:
        return [row for row in self._reports[checkpoint.trial] if (row.index or 0) <= checkpoint.index]

    def _must_copy(self, trial: str) -> bool:
        start = self._starts[trial]
        if start.copies is None:
            return False
        kept = self._writer.state.kept(trial)
        return not kept or kept[-1].origin != start.origin

    async def _record(
        self,
        trial: str,
        status: TrialStatus,
        params: Json,
        error: str | None = None,
        reset: bool = False,
        stopped: bool = False,
    ) -> None:
        metrics: Json = {}
        iterations = 0
        for row in self._reports[trial]:
            metrics = merge(metrics, row.metrics)
            iterations = row.index or 0
        await self._writer.append(TrialUpdate(Trial(trial, status, params, metrics, iterations, error, stopped), reset))

    def _restore(self) -> None:
        """Take up the reports of earlier attempts."""
        history = self._noting_times(read_lines(self._writer.run))
        for trial, rows in surviving(history).items():
            self._reports[trial] = [row for row in rows if row.index]
        for record in self._writer.state.trials.values():
            self._ranking_metric.note(record.metrics)

    def _noting_times(self, lines: Iterator[Json]) -> Iterator[Json]:
        for line in lines:
            self._first_line_times.setdefault(line["attempt"], line["time"])
            yield line
