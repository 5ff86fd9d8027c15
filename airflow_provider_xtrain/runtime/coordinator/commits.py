"""Pairs the ranks' `report()` calls and commits their checkpoints.

Each rank calls `report`, uploads the files that it is assigned, and calls `finish_upload`. If the user's code puts
the checkpoint in storage itself, the files are assigned in between, by `assign_stored_files`.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from ...checkpoint.retention import ranked
from ...run.errors import InputError, XTrainError
from ...run.history.rows import Row, step_of
from ...run.journal.entries import Checkpoint, Manifest
from ...run.journal.folder import attempt_path
from .divergence import not_finite_now
from .files_left import check_what_is_kept
from .messages import Assignment, RankInfo, RankReport, Report
from .progress import Progress
from .rendezvous import Rendezvous
from .resume import Resume
from .run_writer import RunWriter

_CopyStep = Literal["written", "listed", "copied"]


class Commits:
    def __init__(self, writer: RunWriter, rendezvous: Rendezvous, progress: Progress, resume: Resume) -> None:
        self._writer = writer
        self._rendezvous = rendezvous
        self._progress = progress
        self._resume = resume

    async def report(self, caller: RankInfo, call: int, own: RankReport, relay: bool) -> Assignment:
        """Wait for every rank's report number `call`. Record the metrics, and say who uploads which file to where."""
        group, attempt = self._rendezvous.group_of(caller), self._writer.attempt

        async def combine(reports: list[RankReport]) -> list[Assignment]:
            await self._resume.record_start(group)
            group.report_count += 1
            is_stored = any(one.is_stored for one in reports)
            index, metrics, uploaders = group.report_count, reports[0].metrics, self._assign_files(reports)
            name = "-".join(filter(None, (group.trial, f"{index:06d}", uuid.uuid4().hex[:6])))
            path = attempt_path(attempt, f"checkpoints/{name}") if uploaders or is_stored else None
            seconds = round(time.monotonic() - group.clock_start, 3)
            current = {name: value for name, value in metrics.items() if name not in reports[0].older_metrics}
            shown = metrics if group.trial else current
            row = Row(step_of(metrics, index), shown, time.time(), attempt, group.trial, index, seconds, path)
            has_asked = any(rank_report.asked_for_checkpoint for rank_report in reports)
            self._resume.check_report(group, has_asked, saves=bool(path))
            group.has_reported = True
            self._progress.record_row(group, row, for_result=metrics)
            self._progress.divergence.require_none(group)
            folders = sorted({name for one in reports for name in one.empty_folders})
            report = Report(
                row,
                [one.metrics for one in reports],
                current,
                folders,
                set(uploaders),
                self._rendezvous.time_account.trained(group.trial),
                not_finite_now(group),
            )
            if relay:
                group.to_relay[call] = report
            if path:
                group.uploading[call] = report
            counts = Counter(name for rank_report in reports for name in rank_report.files)
            has_shared_names = max(counts.values(), default=0) > 1
            assignments = []
            for rank, rank_report in enumerate(reports):
                files = [name for name in rank_report.files if uploaders[name] == rank]
                shared_names = [name for name in rank_report.files if counts[name] > 1] if has_shared_names else None
                assignments.append(Assignment(call, row, files, bool(uploaders), is_stored, shared_names))
            return assignments

        return (await group.gather(("report", call), caller.rank, own, combine))[caller.rank]

    async def wait_for_ranks(self, caller: RankInfo, call: int, step: _CopyStep) -> None:
        """Raises if a rank's part of this checkpoint has failed."""
        await self._rendezvous.barrier(caller, (step, call))

    async def assign_stored_files(
        self, caller: RankInfo, call: int, files: Mapping[str, object], empty_folders: list[str]
    ) -> tuple[list[str], list[str]]:
        """The files that this rank copies, and those that differ from a lower rank's of the same name.

        Ranks that list the same file, with the same size and time, take turns.
        """
        group = self._rendezvous.group_of(caller)

        async def combine(listings: list[tuple[Mapping[str, object], list[str]]]) -> list[tuple[list[str], list[str]]]:
            report = group.uploading[call]
            shares: list[list[str]] = [[] for _ in listings]
            own_versions: list[list[str]] = [[] for _ in listings]
            report.empty_folders.extend({name for _, names in listings for name in names} - {*report.empty_folders})
            listed_by: dict[str, list[int]] = {}
            for rank, (listing, _) in enumerate(listings):
                for name in listing.keys() - report.uploaded_names:
                    ranks = listed_by.setdefault(name, [])
                    if not ranks or listing[name] == listings[ranks[0]][0][name]:
                        ranks.append(rank)
                    else:
                        own_versions[rank].append(name)
            if not listed_by and not report.uploaded_names:
                raise XTrainError("The folder that was reported holds no file.")
            for turn, (name, ranks) in enumerate(sorted(listed_by.items())):
                shares[ranks[turn % len(ranks)]].append(name)
            return list(zip(shares, own_versions, strict=True))

        return (await group.gather(("listed", call), caller.rank, (files, empty_folders), combine))[caller.rank]

    async def finish_upload(self, caller: RankInfo, call: int, uploaded: Manifest | XTrainError) -> str:
        """Commit once every rank has sent its files' checksums. A rank whose upload failed sends the error."""
        group = self._rendezvous.group_of(caller)
        if isinstance(uploaded, XTrainError):
            for step in get_args(_CopyStep):
                group.abort((step, call), uploaded)

        async def combine(parts: list[Any]) -> str:
            report = group.uploading[call]
            row = report.row
            assert row.checkpoint is not None
            assert row.index is not None
            try:
                if failure := next((part for part in parts if isinstance(part, XTrainError)), None):
                    raise type(failure)(f"The checkpoint of step {row.step} could not be saved. {failure}")
                manifest = {name: about for part in parts for name, about in part.items()}
                checkpoint = Checkpoint(
                    row.checkpoint,
                    manifest,
                    report.checkpoint_metrics,
                    row.step,
                    row.index,
                    row.seconds,
                    row.trial,
                    group.origin,
                    report.empty_folders,
                    report.not_finite,
                    group.source,
                )
                await self.commit(checkpoint)
            finally:
                del group.uploading[call]
            if not group.checkpoint and not self._writer.spec.loads_its_source_again:
                self._writer.release_source_later()
            group.checkpoint = checkpoint
            self._rendezvous.time_account.committed(group.trial, report.trained)
            self._progress.log.committed(row)
            self._progress.metric.warn_if_missing()
            return checkpoint.path

        return await group.gather(("commit", call), caller.rank, uploaded, combine)

    async def commit(self, checkpoint: Checkpoint) -> None:
        """Write the journal entry, and then delete the checkpoints that retention dropped with it."""
        dropped = await self._writer.in_order(lambda: self._writer.write_commit(checkpoint))
        # One that a rank may still want to load stays until the clean-up at the end of the job.
        starts = (one.start for one in self._rendezvous.groups.values() if len(one.loaded) < one.world_size)
        in_use = {start.checkpoint.path for start in starts if start and start.checkpoint}
        self._writer.delete_later([path for path in dropped if path not in in_use])

    async def kept(self, trial: str) -> list[Checkpoint]:
        return self._writer.state.kept(trial)

    async def function_returned(self, caller: RankInfo, files_left: Sequence[str]) -> None:
        """Raises if the training cannot count as finished."""
        group, spec = self._rendezvous.group_of(caller), self._writer.spec
        if group.uploading:
            raise XTrainError("The script ended before its last checkpoint was committed. Do not end it with os._exit.")
        group.returned(caller.rank)
        group.files_left.update(files_left)
        if group.returned_count == group.world_size:
            self._rendezvous.time_account.trial_ended(group.trial)
            await self._resume.record_start(group)
            self._progress.verdicts.end(group.trial)
            await self._progress.divergence.training_ended(group)
            if not spec.sweep:
                check_what_is_kept(spec, self._writer.state.kept(), group.files_left, self._progress.log)
        is_warm = group.start and group.start.ref.uri == self._writer.task_spec.resume_from_checkpoint
        if is_warm and group.start and not group.start.checkpoint and group.last_row is None and not spec.script:
            raise InputError(
                "The function started from resume_from_checkpoint and returned without reporting anything. It "
                "probably took the upstream's epoch count for its own. When os.environ['XTRAIN_START'] is 'warm', "
                "load the weights only."
            )
        # Another trial, or a later stage, may still report it.
        if group.has_reported and not spec.sweep and not spec.ray_script:
            self._progress.metric.require()
            self._warn_if_none_is_ranked()

    async def close(self, clean_up: bool) -> None:
        """Finish all writes and deletions. `clean_up` is safe only once nothing is uploading."""
        writer = self._writer
        await writer.in_order(writer.flush)
        if clean_up and writer.spec.loads_its_source_again:
            writer.release_source_later()
        await asyncio.wrap_future(writer.clean_up_later(include_own=True) if clean_up else writer.delete_later([]))

    def _warn_if_none_is_ranked(self) -> None:
        spec, kept = self._writer.spec, self._writer.state.kept()
        if spec.metric and kept and not ranked(kept, spec):
            self._progress.log.warn_once(
                "unranked",
                f"no checkpoint has a finite {spec.metric!r} of its own step, so best_checkpoint is the latest. Report "
                "it with the checkpoint. With Loop, log it at a multiple of every_steps.",
            )

    def _assign_files(self, reports: list[RankReport]) -> dict[str, int]:
        """Ranks often save the same file. The lowest rank's is the one that is stored under its name."""
        uploaders: dict[str, int] = {}
        for rank, report in enumerate(reports):
            for name in report.files:
                uploaders.setdefault(name, rank)
        return uploaders
