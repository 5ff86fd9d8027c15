"""Pairs the ranks' `report()` calls and commits their checkpoints.

Each rank calls `report`, uploads the files that it is assigned, and calls `finish_upload`. In between, it calls
`compare_files` if ranks have saved files of one name, and `assign_stored_files` if the user's code has put the
checkpoint in storage itself. A rank's answers hold only its own files, so their size does not grow with the ranks.
"""

import time
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...run.errors import XTrainError
from ...run.history.rows import Row, step_of
from ...run.journal.entries import Checkpoint, Manifest
from ...run.journal.folder import attempt_path
from ...run.values import Json
from .group import PerGroup, RankGroup
from .messages import Assignment, RankInfo, RankReport, Report
from .metrics import Metrics
from .rank_files import FileNames, compare_versions
from .relay import Relay
from .rendezvous import Rendezvous
from .resume import Resume
from .run_writer import RunWriter

_COPY_STEPS = ("written", "listed", "copied")
"""The barriers at which ranks wait during an upload, each keyed with the call. One rank's failure ends them all."""


@dataclass
class _Upload:
    """A checkpoint that is reported and not yet committed."""

    row: Row
    checkpoint: Checkpoint
    """Its `files` are empty until the ranks have sent their checksums."""

    uploaded_names: set[str]
    """The files that the ranks upload from their nodes."""

    trained: float
    """Seconds of training that led to it, since the workers started."""


@dataclass
class _Pending:
    """A group's unfinished reports, by the number of the call."""

    uploads: dict[int, _Upload] = field(default_factory=dict)
    to_relay: dict[int, Report] = field(default_factory=dict)


@dataclass
class Commits:
    _writer: RunWriter
    _rendezvous: Rendezvous
    _relay: Relay
    _metrics: Metrics
    _resume: Resume

    def __post_init__(self) -> None:
        self._pending = PerGroup(lambda _: _Pending())

    async def report(self, caller: RankInfo, call: int, own: RankReport, relay: bool) -> Assignment:
        """Wait for every rank's report number `call`. Record the metrics, and say who uploads which file to where."""
        group = self._rendezvous.group_of(caller)

        async def combine(reports: list[RankReport]) -> list[Assignment]:
            await self._resume.record_start(group)
            row = self._next_row(group, reports)
            has_asked = any(report.asked_for_checkpoint for report in reports)
            if not has_asked:
                self._resume.note_report_without_load(group, saves=bool(row.checkpoint))
            self._metrics.record_report(group, row, reports[0].metrics)
            if relay:
                self._pending[group].to_relay[call] = Report(row, [report.metrics for report in reports])
            if row.checkpoint:
                self._pending[group].uploads[call] = self._new_upload(group, row, reports, has_asked)
            return _assign_files(call, row, reports)

        assignments = await group.gather(("report", call), caller.rank, own, combine)
        return assignments[caller.rank]

    async def log_metrics(self, caller: RankInfo, lines: list[tuple[int, float, Json]]) -> None:
        """`lines` has the step, time and metrics of each call of `Loop.log`, or of a script's logger."""
        group = self._rendezvous.group_of(caller)
        group.note_progress()
        if caller.rank in group.loaded_ranks:  # the other ranks may never load, and rows before the start count as lost
            await self._resume.record_start(group)
        self._metrics.record_lines(group, lines)

    async def compare_files(self, caller: RankInfo, call: int, checksums: Mapping[str, int]) -> FileNames:
        """Returns this rank's files that differ from a lower rank's of the same name, which it must upload too."""

        async def combine(checksums_by_rank: list[Mapping[str, int]]) -> list[FileNames]:
            _, differing = compare_versions(checksums_by_rank)
            return differing

        group = self._rendezvous.group_of(caller)
        differing = await group.gather(("checksums", call), caller.rank, checksums, combine)
        return differing[caller.rank]

    async def assign_stored_files(
        self, caller: RankInfo, call: int, files: Mapping[str, object], empty_folders: list[str]
    ) -> FileNames:
        """Returns the files that this rank copies. Ranks that list a file with the same size and time take turns."""
        group = self._rendezvous.group_of(caller)

        async def combine(listings: list[tuple[Mapping[str, object], list[str]]]) -> list[FileNames]:
            upload = self._pending[group].uploads[call]
            folders = {name for _, names in listings for name in names}
            upload.checkpoint.folders.extend(folders.difference(upload.checkpoint.folders))
            versions = []
            for listing, _ in listings:
                versions.append({name: listing[name] for name in listing if name not in upload.uploaded_names})
            holders, shares = compare_versions(versions)
            if not holders and not upload.uploaded_names:
                raise XTrainError("The folder that was reported holds no file.")
            for turn, (name, ranks) in enumerate(sorted(holders.items())):
                rank = ranks[turn % len(ranks)]
                shares[rank][name] = name
            return shares

        shares = await group.gather(("listed", call), caller.rank, (files, empty_folders), combine)
        return shares[caller.rank]

    async def finish_upload(self, caller: RankInfo, call: int, uploaded: Manifest | XTrainError) -> str:
        """Commit once every rank has sent its files' checksums. A rank whose upload failed sends the error."""
        group = self._rendezvous.group_of(caller)
        if isinstance(uploaded, XTrainError):
            for step in _COPY_STEPS:
                group.abort((step, call), uploaded)

        async def combine(parts: list[Any]) -> str:
            upload = self._pending[group].uploads[call]
            checkpoint = upload.checkpoint
            try:
                for part in parts:
                    if isinstance(part, XTrainError):
                        raise type(part)(f"The checkpoint of step {checkpoint.step} could not be saved. {part}")
                    checkpoint.files.update(part)
                await self.commit(checkpoint)
            finally:
                del self._pending[group].uploads[call]
            if not group.checkpoint and not self._writer.spec.loads_its_source_again:
                self._writer.release_source_later()
            group.note_commit(checkpoint)
            self._rendezvous.time_account.committed(group.trial, upload.trained)
            self._metrics.note_commit(upload.row)
            return checkpoint.path

        return await group.gather(("commit", call), caller.rank, uploaded, combine)

    async def relay_report(self, caller: RankInfo, call: int) -> None:
        """Wait until Tune or the user's callbacks have handled this report."""
        group = self._rendezvous.group_of(caller)

        async def combine(_: list[None]) -> None:
            report = self._pending[group].to_relay.pop(call)
            await self._relay.send_and_wait(group, report)

        await group.gather(("relay", call), caller.rank, None, combine)

    async def commit(self, checkpoint: Checkpoint) -> None:
        """Write the journal entry, and then delete the checkpoints that retention dropped with it."""
        dropped = await self._writer.in_order(lambda: self._writer.write_commit(checkpoint))
        # A checkpoint that a rank may still want to load stays until the clean-up at the end of the job.
        in_use = set()
        for group in self._rendezvous.groups.values():
            if group.start and group.start.checkpoint and not group.all_have_loaded:
                in_use.add(group.start.checkpoint.path)
        self._writer.delete_later([path for path in dropped if path not in in_use])

    async def kept(self, trial: str) -> list[Checkpoint]:
        return self._writer.state.kept(trial)

    async def close(self, clean_up: bool) -> None:
        """Finish all writes and deletions. `clean_up` is safe only once nothing is uploading."""
        writer = self._writer
        await writer.in_order(writer.flush)
        if clean_up:
            if writer.spec.loads_its_source_again:
                writer.release_source_later()
            writer.clean_up_later(include_own=True)
        await writer.wait_for_deletions()

    def uploading(self, group: RankGroup) -> list[Checkpoint]:
        return [upload.checkpoint for upload in self._pending[group].uploads.values()]

    def _next_row(self, group: RankGroup, reports: list[RankReport]) -> Row:
        attempt = self._writer.attempt
        index = group.count_report()
        path = None
        if any(report.files or report.is_stored for report in reports):
            name = "-".join(filter(None, (group.trial, f"{index:06d}", uuid.uuid4().hex[:6])))
            path = attempt_path(attempt, f"checkpoints/{name}")
        rank_zero = reports[0]
        step = step_of(rank_zero.metrics, index)
        metrics = rank_zero.metrics if group.trial else rank_zero.current_metrics
        return Row(step, metrics, time.time(), attempt, group.trial, index, round(group.train_time, 3), path)

    def _new_upload(self, group: RankGroup, row: Row, reports: list[RankReport], has_asked: bool) -> _Upload:
        assert row.checkpoint is not None
        checkpoint = Checkpoint(
            path=row.checkpoint,
            files={},
            metrics=reports[0].current_metrics,
            step=row.step,
            index=group.report_count,
            seconds=row.seconds,
            trial=group.trial,
            origin=group.origin,
            folders=sorted({name for report in reports for name in report.empty_folders}),
            not_finite=self._metrics.divergence.not_finite_now(group),
            source=group.warm_start_uri if has_asked else "",
        )
        names = {name for report in reports for name in report.files}
        return _Upload(row, checkpoint, names, self._rendezvous.time_account.trained(group.trial))


def _assign_files(call: int, row: Row, reports: list[RankReport]) -> list[Assignment]:
    """Ranks often save the same file. The lowest rank's is the one that is stored under its name."""
    has_stored_files = any(report.is_stored for report in reports)
    counts = Counter(name for report in reports if report.is_on_disk for name in report.files)
    must_compare = any(count > 1 for count in counts.values())
    assigned: set[str] = set()
    assignments = []
    for report in reports:
        files = {name: name for name in report.files if name not in assigned}
        assigned.update(files)
        to_compare = None
        if must_compare:
            to_compare = [name for name in report.files if report.is_on_disk and counts[name] > 1]
        assignments.append(Assignment(call, row, files, has_stored_files, to_compare))
    return assignments
