"""Lets a job that is stopping commit its last checkpoints."""

import asyncio
import time
from dataclasses import dataclass

from ...run.arguments.spec import LONGEST_DEFAULT_STOP
from .commits import Commits
from .group import RankGroup
from .progress_log import ProgressLog
from .rendezvous import Rendezvous

STOP_SILENCE = 25.0
"""Without a `stop_timeout`, a stop gives up once no rank has been busy with a save for this long."""


@dataclass
class Stopping:
    _rendezvous: Rendezvous
    _log: ProgressLog
    _commits: Commits

    async def save_before_stop(self, timeout: float | None) -> None:
        """Wait until the checkpoints that are uploading are committed, and each `Loop` has committed a last one."""
        awaited = {group: self._last_awaited_report(group) for group in self._rendezvous.groups.values()}
        for group in awaited:
            group.save_requests.ask("stop")
        began = time.monotonic()
        while any(self._is_pending(group, index) for group, index in awaited.items()):
            if time.monotonic() >= self._deadline(list(awaited), began, timeout):
                self._log.add_once("WARNING: the last checkpoint was not committed in time. Raise stop_timeout.")
                return
            await asyncio.sleep(0.05)

    def _last_awaited_report(self, group: RankGroup) -> int:
        if group.save_requests.are_polled:
            return group.report_count + 1
        return max((checkpoint.index for checkpoint in self._commits.uploading(group)), default=0)

    def _is_pending(self, group: RankGroup, index: int) -> bool:
        committed_index = group.checkpoint.index if group.checkpoint else 0
        return self._rendezvous.groups.get(group.trial) is group and committed_index < index

    def _deadline(self, groups: list[RankGroup], began: float, timeout: float | None) -> float:
        if timeout is not None:
            return began + timeout
        # With several ranks, a Loop learns of the request within two steps.
        learned_at = began + 2 * max(group.save_requests.longest_step for group in groups)
        saving_at = max(group.transfers.saving_at for group in groups)
        return min(max(learned_at, saving_at) + STOP_SILENCE, began + LONGEST_DEFAULT_STOP)
