"""Requests that a group's ranks poll for: to save at once, and to scan a script's working folder."""

import asyncio
import logging
from contextlib import suppress
from typing import Literal

log = logging.getLogger(__name__)

SaveReason = Literal["drain", "stop", "diverged"]


class RequestCount:
    def __init__(self) -> None:
        self._value = 0
        self._has_grown = asyncio.Event()

    def raise_to(self, value: int) -> None:
        if value > self._value:
            self._value = value
            self._has_grown.set()
            self._has_grown = asyncio.Event()

    async def poll(self, seen: int, timeout: float) -> int:
        """Returns the count. If it is no higher than `seen`, this first waits for it to grow, up to the timeout."""
        if self._value <= seen:
            with suppress(asyncio.TimeoutError):  # the usual end of a poll, and no error
                await asyncio.wait_for(self._has_grown.wait(), timeout)
        return self._value


class SaveRequests:
    def __init__(self) -> None:
        self.are_polled = False
        """Whether the group saves on request. Only a `Loop`, Transformers and Lightning can."""
        self.longest_step = 0.0
        """The most seconds between two moments at which the group could have saved."""
        self._reasons: set[SaveReason] = set()
        self._count = RequestCount()

    def ask(self, reason: SaveReason) -> None:
        """Each reason counts once."""
        if reason not in self._reasons:
            log.debug("Asking the workers to save: %s", reason)
            self._reasons.add(reason)
            self._count.raise_to(len(self._reasons))

    async def poll(self, seen: int, timeout: float, longest_step: float) -> int:
        self.are_polled = True
        self.longest_step = longest_step
        return await self._count.poll(seen, timeout)
