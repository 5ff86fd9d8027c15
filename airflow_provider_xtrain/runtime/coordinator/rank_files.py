"""Files of one name that differ between ranks. The lowest rank's has the name, and the others' are in a subfolder."""

from collections.abc import Collection, Mapping, Sequence

_FOLDER = ".xtrain-ranks/"

FileNames = dict[str, str]
"""Maps the name under which a file is stored in the checkpoint to the name that it has for one rank."""


def compare_versions(versions: Sequence[Mapping[str, object]]) -> tuple[dict[str, list[int]], list[FileNames]]:
    """`versions` has, for each rank, a value for each of its files that is equal if the files are.

    Returns the ranks that have the lowest rank's version of each file, and each rank's files that differ from that.
    """
    holders: dict[str, list[int]] = {}
    differing: list[FileNames] = [{} for _ in versions]
    for rank, files in enumerate(versions):
        for name, version in files.items():
            ranks = holders.setdefault(name, [])
            if not ranks or version == versions[ranks[0]][name]:
                ranks.append(rank)
            else:
                differing[rank][f"{_FOLDER}{rank}/{name}"] = name
    return holders, differing


def stored_names(names: Collection[str], rank: int) -> dict[str, str]:
    """Returns the files that a rank sees of a checkpoint, each with the name under which its version is stored."""
    prefix = f"{_FOLDER}{rank}/"
    stored = {name: name for name in names if not name.startswith(_FOLDER)}
    stored.update((name.removeprefix(prefix), name) for name in names if name.startswith(prefix))
    return stored
