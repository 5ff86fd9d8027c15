"""Requests that ranks poll for: to save at once, and to scan a script's working folder."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from .group import PerGroup, RankGroup
from .messages import RankInfo
from .rendezvous import Rendezvous

log = logging.getLogger(__name__)

SaveReason = Literal["drain", "stop", "diverged"]


class _Count:
    def __init__(self) -> None:
        self.value = 0
        self._has_grown = asyncio.Event()

    def raise_to(self, value: int) -> None:
        if value > self.value:
            self.value = value
            self._has_grown.set()
            self._has_grown = asyncio.Event()

    async def poll(self, seen: int, timeout: float) -> int:
        """Returns the count. If it is no higher than `seen`, this first waits for it to grow, up to the timeout."""
        if self.value <= seen:
            with suppress(asyncio.TimeoutError):  # the usual end of a poll, and no error
                await asyncio.wait_for(self._has_grown.wait(), timeout)
        return self.value


@dataclass
class _Saves:
    count: _Count = field(default_factory=_Count)
    reasons: set[SaveReason] = field(default_factory=set)
    is_polled: bool = False
    longest_step: float = 0.0


class Requests:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._saves = PerGroup(_Saves)
        self._scans = PerGroup(_Count)

    def ask_for_save(self, group: RankGroup, reason: SaveReason) -> None:
        """Each reason counts once for a group."""
        saves = self._saves[group]
        if reason not in saves.reasons:
            log.debug("Asking the workers %s to save: %s", group.id, reason)
            saves.reasons.add(reason)
            saves.count.raise_to(len(saves.reasons))

    async def wait_for_save(self, caller: RankInfo, seen: int, timeout: float, longest_step: float) -> int:
        """Returns how often the group was asked to save. The caller already knows of `seen` requests."""
        saves = self._saves[self._rendezvous.group_of(caller)]
        saves.is_polled = True
        saves.longest_step = longest_step
        return await saves.count.poll(seen, timeout)

    def saves_on_request(self, group: RankGroup) -> bool:
        """Only a `Loop`, Transformers and Lightning can."""
        return self._saves[group].is_polled

    def longest_step(self, group: RankGroup) -> float:
        """Returns the most seconds between two moments at which the group could have saved."""
        return self._saves[group].longest_step

    async def ask_for_scan(self, caller: RankInfo, number: int) -> None:
        """Have all ranks scan their script's working folder. They number their scans from 1."""
        self._scans[self._rendezvous.group_of(caller)].raise_to(number)

    async def wait_for_scan(self, caller: RankInfo, number: int, timeout: float) -> bool:
        """Returns whether a rank has asked for that scan before the timeout."""
        scans = self._scans[self._rendezvous.group_of(caller)]
        newest = await scans.poll(number - 1, timeout)
        return newest >= number
