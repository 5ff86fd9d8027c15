"""Reads the stacks of a group's ranks on their nodes, and names the rank that hangs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...run.failures.outcome import Outcome, shorten
from ..common.nodes import run_on_nodes
from ..coordinator.messages import RanksView, WorkerLocation
from .stacks import RankStack, kill_ranks, read_stacks

_MOST_STACKS = 6
_MOST_RANGES = 10
_NO_ANSWER = "  It did not answer: it is paused, or its node is gone."


def stacks_of(locations: list[WorkerLocation]) -> list[RankStack]:
    stacks = [RankStack("")] * len(locations)
    for ranks, answer in _on_their_nodes(read_stacks, locations):
        if not isinstance(answer, Exception):
            for rank, stack in zip(ranks, answer, strict=True):
                stacks[rank] = stack
    return stacks


def kill_all(locations: list[WorkerLocation]) -> None:
    _on_their_nodes(kill_ranks, locations)


def with_hung_rank(outcome: Outcome, view: RanksView, stacks: list[RankStack]) -> Outcome:
    rank = hung_rank(stacks, view.waiting, view.returned)
    detail = shorten(f"{outcome.detail}\n{describe_stacks(stacks, rank)}".strip())
    if rank is None:
        return replace(outcome, detail=detail)
    innermost = stacks[rank].text.strip().partition("\n")[0]
    place = f", at {innermost}" if innermost.startswith("File") else ""
    others = "the others waited for it" if view.waiting - {rank} else "it hung"
    message = f"{others}{place}: {outcome.message}"
    # A rank that is still computing has only taken longer than a time limit, which is no fault of its node.
    node = None if stacks[rank].is_busy else view.locations[rank].described_node
    return replace(outcome, message=message, detail=detail, rank=rank, node=node)


def hung_rank(stacks: Sequence[RankStack], waiting: Collection[int], returned: Collection[int]) -> int | None:
    """`waiting` are the ranks that were last seen waiting for others. None if no rank stands out."""
    running = [rank for rank in range(len(stacks)) if rank not in returned]
    silent = [rank for rank in running if not stacks[rank].text and rank not in waiting]
    absent = [rank for rank in running if rank not in waiting]
    paused = [rank for rank in running if not stacks[rank].text]
    if len(running) == 1:
        return running[0]
    suspects = silent or absent or paused
    by_stack = sorted(_by_stack(stacks, suspects or running).values(), key=len)
    is_unique = len(by_stack) > 1 and len(by_stack[0]) < len(by_stack[1])
    if is_unique or 0 < len(suspects) < len(running):
        return by_stack[0][0]
    return None


def describe_stacks(stacks: Sequence[RankStack], hung: int | None) -> str:
    """Ranks with the same stack are shown once. The hung rank comes first, then the rarest stacks."""
    groups = sorted(
        _by_stack(stacks, range(len(stacks))).items(), key=lambda group: (hung not in group[1], len(group[1]))
    )
    if len(groups) > _MOST_STACKS:
        left_out = groups[_MOST_STACKS - 1 : -1]
        others = sorted(rank for _, ranks in left_out for rank in ranks)
        groups[_MOST_STACKS - 1 : -1] = [(f"  They are at {len(left_out)} other places.", others)]
    return "\n".join(f"--- {_name(ranks)}, most recent call first\n{text or _NO_ANSWER}" for text, ranks in groups)


def _by_stack(stacks: Sequence[RankStack], ranks: Collection[int]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[stacks[rank].text].append(rank)
    return groups


def _name(ranks: list[int]) -> str:
    """As in "Ranks 0-6, 8"."""
    ranges = []
    for _, run in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES:] = [f"… ({len(ranks)} in all)"]
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(ranges)}"


def _on_their_nodes(function: Callable[..., Any], locations: list[WorkerLocation]) -> list[tuple[list[int], Any]]:
    """Call the function once on each node, with its ranks' locations. Returns those ranks, and each answer."""
    by_node = defaultdict(list)
    for rank, location in enumerate(locations):
        by_node[location.node].append(rank)
    calls = [(node, ([locations[rank] for rank in ranks],)) for node, ranks in by_node.items()]
    return list(zip(by_node.values(), run_on_nodes(function, calls, timeout=30), strict=True))
