"""Checks, as each rank's function returns, that the training can count as finished and that its work is kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...run.errors import InputError, XTrainError
from ...run.journal.entries import LISTING_FILE
from .commits import Commits
from .messages import RankInfo
from .metrics import Metrics
from .progress_log import ProgressLog
from .rendezvous import Rendezvous
from .resume import Resume
from .run_writer import RunWriter

_MOST_NAMED = 20


@dataclass
class Returns:
    _writer: RunWriter
    _rendezvous: Rendezvous
    _log: ProgressLog
    _metrics: Metrics
    _resume: Resume
    _commits: Commits

    async def function_returned(self, caller: RankInfo, files_left: Sequence[str]) -> None:
        """`files_left` names some of what the rank wrote to its working folder. Raises if a check fails."""
        group = self._rendezvous.group_of(caller)
        spec = self._writer.spec
        if self._commits.uploading(group):
            raise XTrainError("The script ended before its last checkpoint was committed. Do not end it with os._exit.")
        group.note_return(caller.rank, files_left)
        if group.all_have_returned:
            self._rendezvous.time_account.trial_ended(group.trial)
            await self._resume.record_start(group)
            await self._metrics.training_ended(group)
            if not spec.sweep:
                self._check_what_is_kept(group.files_left)
        self._resume.check_return(group)
        # In a sweep or a Ray program, another trial or a later stage may still report the metric.
        if group.has_reported and not spec.sweep and not spec.ray_script:
            self._metrics.ranking_metric.require()
            self._metrics.ranking_metric.warn_if_none_is_ranked()

    def _check_what_is_kept(self, files_left: Collection[str]) -> None:
        spec = self._writer.spec
        kept = self._writer.state.kept()
        wrote = _describe_files(files_left)
        has_match = any(checkpoint.files.keys() != {LISTING_FILE} for checkpoint in kept)
        if spec.checkpoint_glob and not has_match:
            marker = f" that holds a file {spec.checkpoint_marker!r}" if spec.checkpoint_marker else ""
            raise InputError(
                f"The script ended, and checkpoint_glob={spec.checkpoint_glob!r} matched nothing{marker}. {wrote}. Fix "
                "the pattern, which starts at the working folder, or the option that makes the script save."
            )
        if kept:
            return
        if files_left and spec.keeps_artifacts_at_end(has_checkpoint=False):
            wrote += ", kept as artifacts"
        elif files_left:
            wrote += ", which will be deleted"
        fix = "Have it save there" if spec.script else "Save with ray.train.report(metrics, checkpoint=...) or Loop"
        self._log.add(f"WARNING: no checkpoint was committed, so a retry would start from zero. {wrote}. {fix}.")


def _describe_files(files: Collection[str]) -> str:
    if not files:
        return "It wrote nothing to its working folder"
    names = sorted(files, key=lambda name: (name.count("/"), name))
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += " and more"
    return f"It wrote {listed}"
