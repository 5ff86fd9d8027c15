"""Reads the stacks of a group's ranks on their nodes, and names the rank that hangs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...run.failures.outcome import Outcome, shorten
from ..common.nodes import run_on_nodes
from ..coordinator.hung_rank import describe_stacks, hung_rank
from ..coordinator.messages import RankStack, RanksView, WorkerLocation
from .stacks import kill_ranks, read_stacks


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


def _on_their_nodes(function: Callable[..., Any], locations: list[WorkerLocation]) -> list[tuple[list[int], Any]]:
    """Call the function once on each node, with its ranks' locations. Returns those ranks, and each answer."""
    by_node = defaultdict(list)
    for rank, location in enumerate(locations):
        by_node[location.node].append(rank)
    calls = [(node, ([locations[rank] for rank in ranks],)) for node, ranks in by_node.items()]
    return list(zip(by_node.values(), run_on_nodes(function, calls, timeout=30), strict=True))
