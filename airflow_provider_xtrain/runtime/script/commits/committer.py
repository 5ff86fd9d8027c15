"""One rank's part in a scan of the working folder: it shares what has changed, and commits that if it is a save."""

import threading
import time
from dataclasses import replace

from ....checkpoint.disk import describe_size
from ....checkpoint.listing import Listing
from ....run.journal.entries import LISTING_FILE, Manifest
from ....run.values import Json
from ...common.process import say
from ...coordinator.messages import Assignment
from ...worker.session import WorkerSession
from ..folder import restore
from ..folder.artifacts import upload_artifacts
from ..folder.changes import Changes
from ..folder.plan import Moment, Plan, plan_commit, plan_everything
from ..folder.rules import FolderRules, is_inside
from ..folder.saves import without_dropped_saves
from ..folder.start import Start
from ..folder.transfer import FolderUpload
from ..signals import time_of_last_signal
from .events import ScriptEvents
from .findings import Findings, merged_changes
from .gate import Position
from .metrics import LoggedMetrics
from .mistakes import Mistakes
from .writers import LONGEST_BACKGROUND_WAIT

WARN_OF_UNFINISHED_AFTER = 600.0


class Committer:
    def __init__(self, session: WorkerSession, rules: FolderRules, start: Start, events: ScriptEvents) -> None:
        self._session = session
        self._rules = rules
        self._events = events
        self._node = start.node
        self._listing = start.listing
        self._mistakes = Mistakes(session, rules, start, events)
        self._has_ended = False
        self._has_kept_artifacts = False
        self._keeping_artifacts = threading.Lock()
        self.scan_seconds = 0.0

    def scan_and_commit(self, moment: Moment, positions: list[Position]) -> None:
        """All ranks call this together. It returns when the script may go on, and the upload may still be running."""
        self._session.wait()
        began = time.monotonic()
        self._has_ended = moment == "ended"
        findings = self._share_findings(moment)
        rank_zero = findings[0]
        if any(found.reports_itself for found in findings):
            self._leave_commits_to_the_script()
            return
        self._listing = without_dropped_saves(self._listing, self._rules, rank_zero.kept_checkpoints)
        changes = merged_changes(findings)
        changes.upload_again_what_is_not_in(self._listing)
        plan = plan_commit(self._listing, changes, self._rules, moment)
        if moment == "paused" and isinstance(plan, Plan) and any(found.has_background_writer for found in findings):
            plan = "unfinished"
        has_read = [found.has_read_checkpoint for found in findings if found.changes]
        self._mistakes.check(moment, positions, plan, has_read)
        if moment == "paused":
            self._events.budget.spend(time.monotonic() - began)

        is_committed = False
        if isinstance(plan, Plan):
            is_committed = self._commit(plan, changes, moment, rank_zero)
        if not is_committed:
            self._report_to_tune(rank_zero.for_tune)
        if is_committed or (moment == "paused" and plan == "no save"):
            self._events.saved_at_step = None
            self._events.unfinished_since = None
        elif moment == "paused":
            self._put_off(changes)
        if rank_zero.framework_save and moment == "paused" and positions[0].place == "after a save":
            self._fetch_on_every_node(rank_zero.framework_save.needed_on_every_node)
        self._events.metrics.send()

    def scan_for_a_save(self) -> None:
        """Scan this node's folder without the other ranks, to find a save that the script's hooks have missed."""
        if self._node and self._events.saved_at_step is None and self._scan().saved_names(self._rules):
            self._events.notice_save()

    def keep_artifacts(self) -> None:
        """All ranks call this. A script ended early may have been saving, so only its last commit and logs count."""
        with self._keeping_artifacts:
            if self._has_kept_artifacts:
                return
            self._has_kept_artifacts = True
            own = Changes()
            if self._node:
                self._node.forget_all_but(self._listing)
                own = self._scan()
            if not self._has_ended and not self._events.shared.reports_itself:
                own = Changes({name: own.written[name] for name in own.logs}, own.writers)
            changes = Changes.of_all(self._session.all_gather("left", own))
            listing = plan_everything(self._listing, changes, set()).listing
            upload_artifacts(self._session, self._rules, listing, changes.writers)

    def _leave_commits_to_the_script(self) -> None:
        """Forget what was committed of the folder. Retention will drop it, so the artifacts must upload it again."""
        if self._node:
            self._node.mark_committed((), deleted=self._listing.items)
        self._listing = Listing()
        self._events.saved_at_step = None
        self._events.must_check_loading = False
        self._events.metrics.send()

    def _share_findings(self, moment: Moment) -> list[Findings]:
        events = self._events
        has_read = self._mistakes.has_read_checkpoint()
        changes = None
        if self._node and not events.shared.reports_itself:
            changes = self._scan()
        open_files = events.writers.open_files()  # after the scan, so that it covers every file which that found
        if self._node and changes and moment == "running without an optimizer":
            changes.pointers = self._node.pointers(changes)
            changes.signalled_at = time_of_last_signal(self._session.scratch)
        has_background_writer = self._has_background_writer()
        kept = []
        if self._session.rank_info.rank == 0:
            kept = [checkpoint.path for checkpoint in self._session.kept()]
        own = Findings(
            changes=changes,
            open_files=open_files,
            open_logs=events.writers.open_logs(open_files),
            about_to_be_deleted=set(events.about_to_be_deleted),
            renamed=set(events.renamed),
            has_background_writer=has_background_writer,
            has_read_checkpoint=has_read,
            reports_itself=events.shared.reports_itself,
            parameters=events.shared.parameters,
            kept_checkpoints=kept,
            framework_save=events.framework_save,
            for_tune=events.metrics.take_for_tune(),
        )
        events.about_to_be_deleted -= own.about_to_be_deleted
        return self._session.all_gather("findings", own)

    def _has_background_writer(self) -> bool:
        """Whether to wait for a thread or a child process of the script, which may still be writing the save."""
        events = self._events
        if events.gate.position().place == "after a save":
            return False
        if events.unfinished_since and time.monotonic() - events.unfinished_since > LONGEST_BACKGROUND_WAIT:
            return False
        return events.shared.has_writing_thread or events.writers.has_writing_child()

    def _scan(self) -> Changes:
        assert self._node is not None
        began = time.thread_time()
        changes = self._node.find_changes(self._listing)
        self.scan_seconds = time.thread_time() - began
        return changes

    def _commit(self, plan: Plan, changes: Changes, moment: Moment, rank_zero: Findings) -> bool:
        """Returns False if the files changed while they were copied, so that the save was not over after all."""
        events = self._events
        framework_save = rank_zero.framework_save
        has_steps = events.shared.has_framework or events.shared.begun > 0
        step = self._step_of_save(plan, changes, moment)
        listing = replace(plan.listing, optimizer_steps=step)
        best_saves = list(listing.best)
        if framework_save:
            listing = replace(listing, trainers=framework_save.trainers)
            best_saves = framework_save.best
        upload = FolderUpload(self._session, self._rules, self._node, replace(plan, listing=listing), changes)
        is_intact = True
        if moment != "ended":
            is_intact = upload.copy_saved_files()
        step_of_weights = step if has_steps else plan.step
        answers = self._session.all_gather("copied", (is_intact, step_of_weights))
        if not all(is_intact for is_intact, _ in answers):
            upload.discard()
            return False
        _, step_of_weights = answers[0]
        events.writers.ignore_running_children()
        if moment != "running":  # else the script may have told of its next save by now
            events.framework_save = None

        def run_upload(assignment: Assignment) -> Manifest:
            self._listing, manifest = upload.run(assignment, self._listing, best_saves)
            return manifest

        if self._node and moment == "paused":
            self._node.delete_as_other_nodes_did(plan.deleted)
        if self._session.rank_info.rank == 0:
            total = describe_size(sum(item.size for item in listing.items.values()))
            say(f"Committing the working folder: {total}, of which {describe_size(upload.uploaded_size)} is new.")
            self._mistakes.name_an_old_save(plan)
        self._report_earlier_lines(plan, step_of_weights, rank_zero.for_tune)
        metrics = self._metrics_of_save(plan, step_of_weights, rank_zero)
        self._session.report_with_upload(metrics, [LISTING_FILE], run_upload)
        self._mistakes.after_commit(plan)
        return True

    def _report_earlier_lines(self, plan: Plan, step_of_weights: int | None, for_tune: list[LoggedMetrics]) -> None:
        """Send what was logged up to the save. Tune gets the saved weights' metrics with the checkpoint instead."""
        if plan.has_new_weights and step_of_weights is not None:
            for_tune = [line for line in for_tune if line.step_of_weights != step_of_weights]
        self._report_to_tune(for_tune)
        self._events.metrics.send(up_to_step=step_of_weights)

    def _metrics_of_save(self, plan: Plan, step_of_weights: int | None, rank_zero: Findings) -> Json:
        """The checkpoint's metrics. Its step is the framework's, else its name's number, else the optimizer's count."""
        metrics: Json = {}
        if plan.has_new_weights:
            metrics |= self._events.metrics.of_step(step_of_weights)
            if rank_zero.framework_save:
                metrics |= rank_zero.framework_save.metrics
        if plan.step is not None and not self._events.shared.has_framework:
            metrics["step"] = plan.step
        elif step_of_weights is not None:
            metrics["step"] = step_of_weights
        return metrics

    def _step_of_save(self, plan: Plan, changes: Changes, moment: Moment) -> int:
        """The step at which the save was noticed, unless the script has saved again since."""
        events = self._events
        rank = self._session.rank_info.rank
        times = [changes.written[name].modified for name in plan.saved if changes.writers[name] == rank]
        has_saved_since = moment != "paused" and max(times, default=0) > events.noticed_at
        if events.saved_at_step is None or has_saved_since:
            return events.shared.step
        return events.saved_at_step

    def _report_to_tune(self, lines: list[LoggedMetrics]) -> None:
        for line in lines:
            self._events.metrics.send(up_to_step=line.step_of_weights)
            self._session.report({**line.metrics, "step": line.step})

    def _put_off(self, changes: Changes) -> None:
        """Record that the save is not over yet, and warn if that has lasted long."""
        events = self._events
        if events.saved_at_step is None:
            return
        events.unfinished_since = events.unfinished_since or time.monotonic()
        if time.monotonic() - events.unfinished_since > WARN_OF_UNFINISHED_AFTER:
            names = ", ".join(sorted(changes.open_files - changes.logs)[:5]) or "checkpoint_marker"
            self._session.warn(
                f"a save has been unfinished for 10 minutes. It waits for {names}. List a log in `exclude`."
            )

    def _fetch_on_every_node(self, saves: list[str]) -> None:
        if not saves:
            return
        self._session.wait()
        if self._node:
            missing = restore.missing_files(self._rules, self._listing)
            wanted = {name: item for name, item in missing.items() if is_inside(name, set(saves))}
            with self._session.busy(f"Fetching {saves[0]}", sum(item.size for item in wanted.values())) as on_bytes:
                restore.restore(self._rules, replace(self._listing, items=wanted), self._session.store, on_bytes)
            self._node.mark_restored(wanted)
        self._session.all_gather("fetched", None)
