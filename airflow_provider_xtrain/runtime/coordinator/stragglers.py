"""Finds a rank that the others wait for in most steps."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from statistics import fmean, median

PERIODS = 6
"""A straggler is the slowest rank in all but one of this many periods."""

LEAST_SHARE = 0.15
"""In a period, the others must wait for this part of a step longer than the slowest rank does."""

_LEAST_STEPS = 3


@dataclass(frozen=True)
class Straggler:
    rank: int
    share: float
    seconds: float


class StragglerSearch:
    """Each step counts once, however long it takes. So an evaluation or a save on one rank makes no straggler."""

    def __init__(self, world_size: int, period: float, now: float) -> None:
        self._world_size = world_size
        self._period = period
        self._began = now
        self._shares: dict[int, list[float]] = defaultdict(list)
        """For each rank, in this period: the part of each sampled step in which it waited."""
        self._slowest: deque[Straggler | None] = deque(maxlen=PERIODS)
        self._named: set[int] = set()

    def add(self, rank: int, waiting_shares: list[float], now: float) -> Straggler | None:
        """Returns a straggler once, when it is found."""
        self._shares[rank] += waiting_shares
        if now - self._began < self._period or len(self._shares) < self._world_size:
            return None
        if min(map(len, self._shares.values())) < _LEAST_STEPS:
            self._began += self._period  # so that all ranks are not counted again at each call
            return None
        self._slowest.append(self._slowest_of_period(now - self._began))
        self._began = now
        self._shares = defaultdict(list)
        return self._new_straggler()

    def _slowest_of_period(self, seconds: float) -> Straggler | None:
        waited = {rank: fmean(shares) for rank, shares in self._shares.items()}
        slowest = min(waited, key=waited.__getitem__)
        own = waited.pop(slowest)
        share = median(waited.values()) - own
        return Straggler(slowest, share, share * seconds) if share >= LEAST_SHARE else None

    def _new_straggler(self) -> Straggler | None:
        found = [straggler for straggler in self._slowest if straggler]
        for rank, count in Counter(straggler.rank for straggler in found).items():
            if count >= PERIODS - 1 and rank not in self._named:
                self._named.add(rank)
                own = [straggler for straggler in found if straggler.rank == rank]
                share = fmean(straggler.share for straggler in own)
                return Straggler(rank, round(share, 2), round(sum(straggler.seconds for straggler in own), 1))
        return None
