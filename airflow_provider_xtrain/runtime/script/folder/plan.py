"""Decides what to commit of the changes in a working folder. It is pure, so all ranks come to the same plan.

A match is a file or a folder that `checkpoint_glob` matches.
"""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from ....checkpoint.listing import Listing
from .changes import Changes
from .rules import FolderRules, is_inside, numbers_in, series_of
from .saves import Matches, find_matches, linked_matches, superseded, without

Moment = Literal["paused", "ended", "running", "running without an optimizer"]
"""`paused`: all ranks wait at an optimizer step or in a framework's hook. `ended`: all have exited with code 0."""

NoCommit = Literal["no save", "unfinished"]

_ARRAYS_AND_TABLES = (".npy", ".npz", ".parquet", ".arrow", ".feather")


@dataclass(frozen=True)
class Plan:
    listing: Listing
    """The folder after the commit. Files that must be uploaded are not `stored` yet."""

    written: set[str]
    """The changes that need no later commit. Some may be saves that are passed over for a newer one."""

    deleted: set[str]
    saved: set[str]
    """The files and links that make this a save."""

    step: int | None = None
    """The number that the `*` of `checkpoint_glob` matched."""

    has_new_weights: bool = False
    """Whether the checkpoint's weights come from this save. The newest metrics do not describe earlier ones."""

    def own_files(self) -> dict[str, str]:
        """The files that go in the checkpoint's own folder, each with its path there."""
        matches = set(self.listing.matches)
        own = {}
        for name in self.listing.of_kind("file"):
            if name in matches:
                own[name] = posixpath.basename(name)
            elif is_inside(name, matches):
                own[name] = posixpath.relpath(name, self.listing.matches[0])
        return own


def plan_commit(listing: Listing, changes: Changes, rules: FolderRules, moment: Moment) -> Plan | NoCommit:
    saved = changes.saved_names(rules)
    if rules.checkpoint_glob:
        return _plan_with_glob(listing, changes, rules, moment, saved)
    if not saved or moment not in ("paused", "ended"):
        return "no save"
    if moment == "paused" and _is_being_written(saved, changes):
        return "unfinished"
    plan = _with_matches(plan_everything(listing, changes, saved), [], changes, rules)
    last_written = listing.last_written
    last_save = [name for name in plan.listing.items if last_written == "." or is_inside(name, {last_written})]
    if plan.has_new_weights or not _may_hold_weights(last_save, plan.listing, changes):
        last_written = posixpath.commonpath(list(saved)) or "."
    return replace(plan, listing=replace(plan.listing, last_written=last_written))


def plan_everything(listing: Listing, changes: Changes, saved: set[str]) -> Plan:
    return _apply(listing, changes, set(changes.written), changes.deleted, saved)


def _plan_with_glob(
    listing: Listing, changes: Changes, rules: FolderRules, moment: Moment, saved: set[str]
) -> Plan | NoCommit:
    changed = {match: names for match, names in find_matches(changes.written, rules).items() if saved & set(names)}
    finished = _finished_matches(changed, listing, changes, rules, moment)
    unfinished = changed.keys() - finished
    if not finished:
        if unfinished:
            return "unfinished"
        return _plan_without_a_new_match(listing, changes, rules, moment, saved)

    written = {name for name in changes.written if not is_inside(name, unfinished)}
    if unfinished or moment not in ("paused", "ended"):
        written = _from_before_the_next_save(written, finished, changed, changes, rules)
    written -= changes.open_files - changes.logs
    written -= _empty_matches(written, listing, changes, rules)
    deleted = {name for name in changes.deleted if not is_inside(name, unfinished)}
    plan = _apply(listing, changes, written, deleted, saved & written)

    older = superseded(finished, rules)
    passed_over = {match for match in older if _is_only_an_earlier_step(match, changed, changes, rules)}
    passed_over -= linked_matches(plan.listing, rules)
    plan = replace(plan, listing=without(plan.listing, passed_over))
    return _with_matches(plan, [match for match in finished if match not in passed_over], changes, rules)


def _plan_without_a_new_match(
    listing: Listing, changes: Changes, rules: FolderRules, moment: Moment, saved: set[str]
) -> Plan | NoCommit:
    """The plan for a script that has saved nothing, or only what `checkpoint_glob` does not match."""
    if moment not in ("paused", "ended"):
        return "no save"
    plan = plan_everything(listing, changes, saved)
    plan = replace(plan, listing=without(plan.listing, _empty_matches(plan.written, listing, changes, rules)))
    matches = list(find_matches(plan.listing.items, rules))
    if moment == "ended" and matches:
        if listing.matches:
            return "no save"  # the rest goes to the artifacts
    elif not saved or (matches and rules.checkpoint_marker):
        return "no save"
    elif moment == "paused" and _is_being_written(saved, changes):
        return "unfinished"
    still_there = [match for match in matches if match in listing.matches]
    return _with_matches(plan, still_there or matches[-1:], changes, rules)


def _apply(listing: Listing, changes: Changes, written: set[str], deleted: set[str], saved: set[str]) -> Plan:
    items = without(listing, deleted).items
    items.update((name, item) for name, item in changes.written.items() if name in written)
    return Plan(replace(listing, items=items), written, deleted, saved)


def _with_matches(plan: Plan, matches: list[str], changes: Changes, rules: FolderRules) -> Plan:
    """The checkpoint's own folder gets the newest match that is a folder, or else the files beside the newest."""
    if not matches:
        listing = replace(plan.listing, matches=[], last_written="")
        return replace(plan, listing=listing, has_new_weights=_may_hold_weights(plan.saved, listing, changes))
    files = plan.listing.of_kind("file")
    folders = [match for match in matches if match not in files]
    beside = [match for match in matches if posixpath.dirname(match) == posixpath.dirname(matches[-1])]
    own = folders[-1:] or beside
    steps = (rules.step_of(match) for match in reversed(own))
    newest_step = next((step for step in steps if step is not None), None)
    listing = replace(plan.listing, matches=own, last_written=matches[-1])
    has_new_weights = any(is_inside(name, set(own)) for name in plan.saved)
    return replace(plan, listing=listing, step=newest_step, has_new_weights=has_new_weights)


def _may_hold_weights(names: Collection[str], listing: Listing, changes: Changes) -> bool:
    """Whether these files have a byte for each trained parameter. Arrays and tables, such as predictions, add none."""
    files = listing.of_kind("file")
    sizes = [files[name].size for name in names if name in files and not name.endswith(_ARRAYS_AND_TABLES)]
    return bool(sizes) and sum(sizes) >= changes.parameters


def _finished_matches(
    changed: Matches, listing: Listing, changes: Changes, rules: FolderRules, moment: Moment
) -> list[str]:
    being_written = [match for match, names in changed.items() if _is_being_written(set(names), changes)]
    # `model-5.pt` waits for `optimizer-5.pt`.
    numbers_being_written = [numbers_in(rules.wildcard_text(match)) for match in being_written]
    closed = [match for match in changed if numbers_in(rules.wildcard_text(match)) not in numbers_being_written]
    if rules.checkpoint_marker:
        return [match for match in closed if _has_marker(match, changed[match], listing, changes, rules, moment)]
    if moment in ("paused", "ended"):
        return closed
    if moment == "running":
        return []
    pointers = {name for name in changes.pointers if any(_points_to(name, match, changed, changes) for match in closed)}
    return [match for match in closed if match in pointers or _is_over_without_an_optimizer(match, changed, changes)]


def _is_being_written(names: set[str], changes: Changes) -> bool:
    """Whether a file is open, or torch.distributed.checkpoint has not yet written `.metadata`, which comes last."""
    if names & (changes.open_files - changes.logs):
        return True
    folders: dict[str, list[str]] = {}
    for name in names:
        if name.endswith((".distcp", ".metadata")):
            folders.setdefault(posixpath.dirname(name), []).append(name)
    for files in folders.values():
        shards = [name for name in files if name.endswith(".distcp")]
        if shards and not any(_is_newest(name, shards, changes) for name in files if name.endswith(".metadata")):
            return True
    return False


def _has_marker(
    match: str, names: list[str], listing: Listing, changes: Changes, rules: FolderRules, moment: Moment
) -> bool:
    marker = f"{match}/{rules.checkpoint_marker}"
    if marker not in changes.written:
        return False
    if moment == "ended" or (moment == "paused" and match not in listing.items):
        return True
    return _is_newest(marker, [name for name in names if name not in changes.logs], changes)


def _is_newest(name: str, others: list[str], changes: Changes) -> bool:
    """Whether none of the others was written later. Only one node's times are compared, as clocks differ."""
    same_node = [other for other in others if changes.writers[other] == changes.writers[name]]
    return all(changes.written[other].modified <= changes.written[name].modified for other in same_node)


def _points_to(pointer: str, match: str, changed: Matches, changes: Changes) -> bool:
    return changes.pointers[pointer] == posixpath.basename(match) and _is_newest(pointer, changed[match], changes)


def _is_over_without_an_optimizer(match: str, changed: Matches, changes: Changes) -> bool:
    """Whether the match got its name by a rename, a pointer file names it, or the next save of its series has begun."""
    if match in changes.finished:
        return True
    if any(_points_to(pointer, match, changed, changes) for pointer in changes.pointers):
        return True
    if _time_of(changed[match], changes) <= changes.signalled_at:  # a handler may have cut it short and saved again
        return False
    in_order = list(changed)
    later = in_order[in_order.index(match) + 1 :]
    return any(series_of(other) == series_of(match) and numbers_in(other) > numbers_in(match) for other in later)


def _from_before_the_next_save(
    written: set[str], finished: list[str], changed: Matches, changes: Changes, rules: FolderRules
) -> set[str]:
    """The names that belong to the finished matches or are older. Newer ones may be part of a save under way."""
    finished_at = _time_of(changed[finished[-1]], changes)
    finished_names = {posixpath.basename(match) for match in finished}

    def belongs(name: str) -> bool:
        if rules.match_of(name) in finished or name in changes.logs or changes.pointers.get(name) in finished_names:
            return True
        return changes.written[name].modified < finished_at

    return set(filter(belongs, written))


def _empty_matches(written: set[str], listing: Listing, changes: Changes, rules: FolderRules) -> set[str]:
    """The folders of a save that has no file yet. A script that looks for its newest save would fail on them."""
    with_files = {*find_matches(changes.written, rules), *listing.items}
    folders = [name for name in written if changes.written[name].kind == "folder" and rules.match_of(name)]
    return {name for name in folders if rules.match_of(name) not in with_files}


def _is_only_an_earlier_step(match: str, changed: Matches, changes: Changes, rules: FolderRules) -> bool:
    """Whether the match is an earlier save, and not one rank's part of the newest, such as `optimizer_0.pt`."""
    last_step = max(changes.steps.get(name, 0) for names in changed.values() for name in names)
    if last_step and any(changes.steps.get(name) == last_step for name in changed[match]):
        return False
    is_renamed = all(changes.written[name].stored for name in changed[match])
    return len(numbers_in(rules.wildcard_text(match))) == 1 and not is_renamed


def _time_of(names: list[str], changes: Changes) -> int:
    return max(changes.written[name].modified for name in names)
