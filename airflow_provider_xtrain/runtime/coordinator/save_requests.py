"""Asks workers to save at once: when a node is being drained, the job is stopping, or the loss has diverged."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from .group import PerGroup, RankGroup
from .messages import RankInfo
from .rendezvous import Rendezvous

log = logging.getLogger(__name__)

Reason = Literal["drain", "stop", "diverged"]


@dataclass
class _Requests:
    reasons: set[Reason] = field(default_factory=set)
    has_new: asyncio.Event = field(default_factory=asyncio.Event)
    is_polled: bool = False
    longest_step: float = 0.0


class SaveRequests:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._requests = PerGroup(_Requests)

    async def poll(self, caller: RankInfo, timeout: float, longest_step: float) -> int:
        """Wait for a new request, up to the timeout. Returns how many the group has had."""
        requests = self._requests[self._rendezvous.group_of(caller)]
        requests.is_polled = True
        requests.longest_step = longest_step
        with suppress(asyncio.TimeoutError):  # the usual answer to a poll, and no error
            await asyncio.wait_for(requests.has_new.wait(), timeout)
        requests.has_new.clear()
        return len(requests.reasons)

    def ask(self, group: RankGroup, reason: Reason) -> None:
        """Each reason counts once for a group."""
        requests = self._requests[group]
        if reason not in requests.reasons:
            log.debug("Asking the workers %s to save: %s", group.id, reason)
            requests.reasons.add(reason)
            requests.has_new.set()

    def are_taken_by(self, group: RankGroup) -> bool:
        """Only a `Loop`, Transformers and Lightning can save on request."""
        return self._requests[group].is_polled

    def longest_step(self, group: RankGroup) -> float:
        """Returns the most seconds between two moments at which the group could have saved."""
        return self._requests[group].longest_step
