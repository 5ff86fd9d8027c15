"""Functions with which downstream tasks find, fetch and protect what trainings produced, without Ray or torch."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checkpoint.protection import protect, unprotect
from .checkpoint.ref import CheckpointRef
from .lifecycle.summary import summaries_under
from .run.arguments.checks import checkpoint_uri
from .run.arguments.location import clean_uri
from .run.errors import InputError
from .run.history import rows as history
from .run.journal.folder import Run
from .run.store import Access
from .run.values import revive


def download_checkpoint(
    checkpoint: str | Mapping[str, Any], target: str | os.PathLike[str] | None = None, *, aws_conn_id: str | None = None
) -> Path:
    """Download a checkpoint, verify it against its commit, and return its folder.

    `checkpoint` is a URI, or a task's or sensor's result. `target` must be empty or absent; the default is a new
    temporary folder. If anything is wrong, this raises and leaves no partial files.
    """
    access = _access(aws_conn_id)
    ref = CheckpointRef.find(checkpoint_uri(checkpoint, "checkpoint"), access)
    if target is None:
        target = tempfile.mkdtemp(prefix="checkpoint-")
    folder = Path(target).expanduser()
    ref.download_to_empty_folder(access, folder)
    return folder


def read_metrics(
    run: str | Mapping[str, Any], *, stage: int | None = None, aws_conn_id: str | None = None
) -> list[dict[str, Any]]:
    """The metric history of a `run_uri` or a result, without the steps that were lost and trained again.

    Each row holds the reported metrics and `step`; in a sweep, also `trial_id`. `stage` is one of a Ray program's,
    by default its last.
    """
    given = run.get("run_uri") if isinstance(run, Mapping) else run
    uri = clean_uri(given, "run")
    found = Run.find(uri, _access(aws_conn_id))
    if not found.exists():
        raise InputError(f"There is no run at {uri}. Pass a task's result, or its `run_uri`.")
    metrics = []
    for trial, rows in history.surviving(history.read_lines(found, stage)).items():
        of_trial = {"trial_id": trial} if trial else {}
        for row in history.one_for_each_step(rows):
            metrics.append({"step": row.step, **of_trial, **revive(row.metrics)})
    return metrics


def list_runs(prefix: str, *, aws_conn_id: str | None = None) -> list[dict[str, Any]]:
    """A summary of each run in a storage, or in any folder of it such as one DAG's. The newest is first."""
    return summaries_under(clean_uri(prefix, "prefix"), _access(aws_conn_id))


def protect_checkpoint(
    checkpoint: str | Mapping[str, Any], *, undo: bool = False, aws_conn_id: str | None = None
) -> None:
    """Keep a checkpoint from retention, `keep_runs` and `xtrain prune`, until this is called with `undo=True`.

    `checkpoint` is a URI, or a task's or sensor's result.
    """
    uri = checkpoint_uri(checkpoint, "checkpoint")
    if undo:
        unprotect(uri, _access(aws_conn_id))
    else:
        protect(uri, _access(aws_conn_id))


def _access(aws_conn_id: str | None) -> Access:
    if aws_conn_id is None:
        return Access()
    from .hooks import access

    return access(aws_conn_id)
