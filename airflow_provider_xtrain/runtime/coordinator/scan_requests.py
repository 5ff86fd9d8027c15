"""Lets one rank of a script ask all ranks to scan their working folders. The ranks number their scans from 1."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from .group import PerGroup
from .messages import RankInfo
from .rendezvous import Rendezvous


@dataclass
class _Requests:
    newest: int = 0
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    async def wait_for(self, number: int) -> None:
        async with self.changed:
            await self.changed.wait_for(lambda: self.newest >= number)


class ScanRequests:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._requests = PerGroup(_Requests)

    async def ask_for_scan(self, caller: RankInfo, number: int) -> None:
        requests = self._requests[self._rendezvous.group_of(caller)]
        async with requests.changed:
            if number > requests.newest:
                requests.newest = number
                requests.changed.notify_all()

    async def wait_for_scan(self, caller: RankInfo, number: int, timeout: float) -> bool:
        """Returns whether a rank has asked for that scan before the timeout."""
        requests = self._requests[self._rendezvous.group_of(caller)]
        with suppress(asyncio.TimeoutError):  # the usual answer to a poll, and no error
            await asyncio.wait_for(requests.wait_for(number), timeout)
        return requests.newest >= number
