"""What the ranks tell each other when they have scanned their working folders."""

from dataclasses import dataclass

from ..folder.changes import Changes
from .events import FrameworkSave
from .metrics import LoggedMetrics


@dataclass(frozen=True)
class Findings:
    """One rank's findings. Of the last four fields, only rank 0's values are used."""

    changes: Changes | None
    """What has changed on this rank's node, or None if another rank scans that folder."""

    open_files: set[str]
    open_logs: set[str]
    about_to_be_deleted: set[str]
    renamed: set[tuple[int, int]]
    """The inode and the modification time of each path that was renamed to a match of `checkpoint_glob`."""

    has_background_writer: bool
    has_read_checkpoint: bool | None
    reports_itself: bool

    parameters: int
    kept_checkpoints: list[str]
    framework_save: FrameworkSave | None
    for_tune: list[LoggedMetrics]


def merged_changes(findings: list[Findings]) -> Changes:
    """The changes of all nodes together, with what each rank knows of its script's files."""
    nodes = [found.changes for found in findings if found.changes]
    changes = Changes.of_all(nodes)
    changes.parameters = findings[0].parameters
    renamed = set()
    for found in findings:
        renamed |= found.renamed
        changes.finished |= found.about_to_be_deleted
        changes.open_files |= found.open_files
        changes.logs |= found.open_logs

    matches_so_far = {match for node in nodes for match in node.matches_so_far}
    if len(matches_so_far) > 1:  # a node that had no part in the first save is not waited for
        nodes = [node for node in nodes if node.matches_so_far]
    for match, item in changes.written.items():
        is_renamed = [node.identities.get(match) in renamed for node in nodes]
        if all(is_renamed) or (item.kind == "file" and any(is_renamed)):  # a node may still write its part of a folder
            changes.finished.add(match)
    return changes
