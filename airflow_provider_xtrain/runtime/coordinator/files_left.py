"""Says so when a training ends and what it wrote is not kept."""

from collections.abc import Collection, Sequence

from ...run.arguments.spec import Spec
from ...run.errors import InputError
from ...run.journal.entries import LISTING_FILE, Checkpoint
from .progress_log import ProgressLog

_MOST_NAMED = 20


def check_what_is_kept(spec: Spec, kept: Sequence[Checkpoint], files_left: Collection[str], log: ProgressLog) -> None:
    names = sorted(files_left, key=lambda name: (name.count("/"), name))
    listed = ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")
    wrote = f"It wrote {listed}" if names else "It wrote nothing to its working folder"
    has_match = any(checkpoint.files.keys() != {LISTING_FILE} for checkpoint in kept)
    if spec.checkpoint_glob and not has_match:
        marker = f" that holds a file {spec.checkpoint_marker!r}" if spec.checkpoint_marker else ""
        raise InputError(
            f"The script ended, and checkpoint_glob={spec.checkpoint_glob!r} matched nothing{marker}. {wrote}. Fix the "
            "pattern, which starts at the working folder, or the option that makes the script save."
        )
    if kept:
        return
    if names:
        wrote += ", kept as artifacts" if spec.keeps_artifacts_at_end(False) else ", which will be deleted"
    fix = "Have it save there" if spec.script else "Save with ray.train.report(metrics, checkpoint=...) or Loop"
    log.add(f"WARNING: no checkpoint was committed, so a retry would start from zero. {wrote}. {fix}.")
