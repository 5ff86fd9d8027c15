"""Says so when a training ends and what it wrote is not kept."""

from collections.abc import Collection

from ...run.errors import InputError
from ...run.spec import Spec
from .progress_log import ProgressLog

_MOST_NAMED = 20


def check_what_is_kept(spec: Spec, has_checkpoint: bool, files_left: Collection[str], log: ProgressLog) -> None:
    names = sorted(files_left, key=lambda name: (name.count("/"), name))
    listed = ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")
    wrote = f"It wrote {listed}" if names else "It wrote nothing to its working folder"
    if has_checkpoint:
        if spec.script and names and not spec.keep_artifacts:
            log.add(f"WARNING: the script left {listed}. To keep these and hand them on, set keep_artifacts=True.")
    elif spec.checkpoint_glob:
        marker = f" that holds a file {spec.checkpoint_marker!r}" if spec.checkpoint_marker else ""
        raise InputError(
            f"The script ended, and checkpoint_glob={spec.checkpoint_glob!r} matched nothing{marker}. {wrote}. Fix the "
            "pattern, which starts at the working folder, or the option that makes the script save."
        )
    else:
        fate = "" if not names else ", kept as artifacts" if spec.keep_artifacts else ", which will be deleted"
        fix = "Set checkpoint_glob" if spec.script else "Save with ray.train.report(metrics, checkpoint=...) or Loop"
        log.add(f"WARNING: no checkpoint was committed, so a retry would start from zero. {wrote}{fate}. {fix}.")
