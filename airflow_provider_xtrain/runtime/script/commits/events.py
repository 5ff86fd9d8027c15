"""What the hooks in a script's process tell its worker. Each method is called from there, and may make it wait."""

import time
from dataclasses import dataclass

from ....run.errors import InputError
from ....run.failures.outcome import Outcome
from ....run.logs import ignoring
from ....run.values import Json
from ...coordinator.rendezvous import Rendezvous
from ...worker.session import WorkerSession
from ..folder.rules import FolderRules
from ..folder.start import Start
from .gate import Gate, Place
from .metrics import LoggedMetrics, ScriptMetrics
from .shared import SharedState
from .writers import ScriptWriters

LOADED_BY_STEP = 3
"""A script has loaded its checkpoint before this step. One or two may come earlier, to make an optimizer's state."""


@dataclass(frozen=True)
class FrameworkSave:
    """What Transformers or Lightning says about a save that it has finished."""

    metrics: Json
    trainers: list[Json]
    best: list[str]
    needed_on_every_node: list[str]
    """The saves that all ranks are about to load."""


class PauseBudget:
    """Keeps pauses to a hundredth of the time in the long run, should a script rewrite some file at every step."""

    LIMIT = 2.0
    """The most seconds that the budget can hold, or be short of."""
    LEAST_COST = 0.05

    def __init__(self) -> None:
        self._seconds = self.LIMIT
        self._counted_at = time.monotonic()

    def left(self) -> float:
        now = time.monotonic()
        earned = (now - self._counted_at) / 100
        self._seconds = min(self._seconds + earned, self.LIMIT)
        self._counted_at = now
        return self._seconds

    def spend(self, seconds: float) -> None:
        cost = max(seconds, self.LEAST_COST)
        self._seconds = max(self.left() - cost, -self.LIMIT)


class ScriptEvents:
    def __init__(self, session: WorkerSession, rules: FolderRules, start: Start) -> None:
        self.shared_file = session.scratch / f"steps-{session.rank_info.rank}"
        self.shared = SharedState.in_file(self.shared_file)
        self.shared.step = start.listing.optimizer_steps
        if session.started_from and not start.listing.items:
            self.shared.step = session.started_from.step
        self.shared.reports_itself = start.reports_itself
        self.gate = Gate(self.shared)
        self.budget = PauseBudget()
        self.metrics = ScriptMetrics(session)
        self.writers = ScriptWriters(rules)
        self._session = session
        self._start = start

        self.scan_number = 1
        """The number of the scan of the folder that is under way or comes next. All ranks count alike."""
        self.failure: BaseException | None = None
        """Why nothing can be committed any more."""
        self.scripts_failure: Outcome | None = None

        self.saved_at_step: int | None = None
        """The step of a save that was noticed, until it is committed."""
        self.noticed_at = 0
        self.unfinished_since: float | None = None
        """When the folder was first found in the middle of that save."""
        self.renamed: set[tuple[int, int]] = set()
        self.about_to_be_deleted: set[str] = set()

        self.must_check_loading = bool(start.added_args and start.to_be_read)
        self.framework_save: FrameworkSave | None = None
        """The framework's last save. It stays until its commit, as its files may be written in the background."""

    def before_step(self, has_written: bool, lines: list[LoggedMetrics]) -> None:
        if self.shared.begun == 1:
            self.writers.training_began()
        if self._start.node and (has_written or self.shared.begun == 1):
            self._start.node.note_step(self.shared.begun, self._time_on_disk())
        self.metrics.add(lines)
        if has_written:
            self.notice_save()
        wants_pause = self.must_pause() or (has_written and self._can_commit_soon())
        self.gate.wait_at_step(wants_pause, self.ask_for_scan)
        self._raise_failure()
        if self.saved_at_step is None or not wants_pause:
            self.metrics.send()

    def log(self, lines: list[LoggedMetrics]) -> None:
        self._raise_failure()
        self.metrics.add(lines)
        self.metrics.send()

    def framework_saved(self, save: FrameworkSave) -> None:
        """Returns once the files are copied, so the script may then overwrite them."""
        self.framework_save = save
        self.notice_save()
        self._wait_at("after a save")

    def before_rename(self, inode: int, modified: int) -> None:
        self.renamed.add((inode, modified))

    def before_deletion(self, finished_match: str | None) -> None:
        """Returns once what is finished has been copied. A script deletes a save only when that is over."""
        if finished_match:
            self.about_to_be_deleted.add(finished_match)
        self._wait_at("before a change")

    def before_own_checkpoint(self) -> None:
        """The script uses `Loop` or `ray.train.report`, so those make its checkpoints from now on."""
        if self._session.context.spec.checkpoint_glob:
            raise InputError("The script commits its own checkpoints. Leave checkpoint_glob out.")
        self.shared.reports_itself = True
        self._wait_at("before a change")

    def script_raised(self, outcome: Outcome) -> None:
        self.scripts_failure = outcome

    def script_ended(self, by_itself: bool) -> None:
        """Unlike the other events, this one comes from the worker."""
        self.gate.script_ended(by_itself)
        with ignoring(Exception):  # the scans then fail too, and say why
            self.ask_for_scan()

    def notice_save(self) -> None:
        self.noticed_at = time.time_ns()
        if self.unfinished_since is None or self.saved_at_step is None:  # a background save has the step of its start
            self.saved_at_step = self.shared.step

    def must_pause(self) -> bool:
        """Whether the ranks must pause though nothing may have been saved."""
        is_check_due = self.must_check_loading and self.shared.begun >= LOADED_BY_STEP
        return is_check_due or self.metrics.tune_is_waiting

    def ask_for_scan(self) -> None:
        self._session.context.coordinator.call(Rendezvous.ask_for_scan, self._session.rank_info, self.scan_number)

    def _time_on_disk(self) -> int:
        """The present time by the file system's clock, which lags behind `time.time()`."""
        self.shared_file.touch()
        return self.shared_file.stat().st_mtime_ns

    def _can_commit_soon(self) -> bool:
        """Whether a pause is worth it. If saves come faster than uploads, the newest one is committed later."""
        if self.shared.reports_itself:
            return False
        if self._session.rank_info.trial:  # Tune compares trials by their number of reports
            return True
        began = time.monotonic()
        seconds = self.budget.left()
        if seconds > 0 and self._session.is_uploading:
            self._session.wait_for_upload(seconds / 4)
            self.budget.spend(time.monotonic() - began)
        return seconds > 0 and not self._session.is_uploading

    def _wait_at(self, place: Place) -> None:
        self.gate.wait_at(place, self.ask_for_scan)
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self.failure:
            raise self.failure
