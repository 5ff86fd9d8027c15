"""The matches of `checkpoint_glob` among a working folder's items, and which of them are old."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ....checkpoint.listing import Item, Listing
from ....run.journal.folder import checkpoint_that_stored, is_shared_file
from .rules import FolderRules, is_inside, numbers_in, series_of

Matches = dict[str, list[str]]
"""The names of each match's files. The match that was written last is the last."""


def find_matches(items: Mapping[str, Item], rules: FolderRules) -> Matches:
    files: Matches = {}
    for name, item in items.items():
        match = rules.match_of(name)
        if match and item.kind == "file":
            files.setdefault(match, []).append(name)

    def order(match: str) -> tuple[int, list[float], str]:
        # A file system's clock is coarse, so a tie goes by the numbers in the names.
        return max(items[name].modified for name in files[match]), numbers_in(match), match

    return {match: files[match] for match in sorted(files, key=order)}


def superseded(matches: Collection[str], rules: FolderRules) -> set[str]:
    """The matches that have a later one of the same model and series. `matches` is in the order of their writing."""
    newest = {(rules.model_of(match), series_of(match)): match for match in matches}
    return set(matches) - set(newest.values())


def linked_matches(listing: Listing, rules: FolderRules) -> set[str]:
    """The matches that a link such as `best` points to."""
    matches = set()
    for name, item in listing.of_kind("link").items():
        target = rules.name_of((rules.path / name).parent / item.target)
        match = target and rules.match_of(target)
        if match:
            matches.add(match)
    return matches


def old_saves(listing: Listing, rules: FolderRules) -> Matches:
    """The saves that stay in the folder only as long as retention keeps the checkpoint that committed them."""
    matches = find_matches(listing.items, rules)
    old = superseded(matches, rules) - {*listing.matches, listing.last_written} - linked_matches(listing, rules)
    return {match: matches[match] for match in old}


def without_dropped_saves(listing: Listing, rules: FolderRules, kept: Collection[str]) -> Listing:
    """The listing without what retention has dropped. `kept` has the paths of the checkpoints that the run keeps."""
    dropped = set()
    for match, names in old_saves(listing, rules).items():
        is_kept = any(checkpoint_that_stored(listing.items[name].stored) in kept for name in names)
        if not is_kept and match not in listing.best:
            dropped.add(match)
    for name, item in listing.of_kind("file").items():
        if not is_shared_file(item.stored) and checkpoint_that_stored(item.stored) not in kept:
            dropped.add(rules.match_of(name) or name)
    return without(listing, dropped)


def without(listing: Listing, names: set[str]) -> Listing:
    """The listing without these names, and what is below them."""
    return replace(listing, items={name: item for name, item in listing.items.items() if not is_inside(name, names)})
