"""Lets a job that is stopping commit its last checkpoints."""

import asyncio
import time

from ...run.arguments.spec import LONGEST_DEFAULT_STOP
from .group import RankGroup
from .progress import Progress
from .rendezvous import Rendezvous

STOP_SILENCE = 25.0
"""Without a `stop_timeout`, a stop gives up once no rank has been busy with a save for this long."""


class Stopping:
    def __init__(self, rendezvous: Rendezvous, progress: Progress) -> None:
        self._rendezvous = rendezvous
        self._progress = progress

    async def save_before_stop(self, timeout: float | None) -> None:
        """Wait until the checkpoints that are uploading are committed, and each `Loop` has committed a last one."""
        groups = self._rendezvous.groups
        awaited = [(group, _last_awaited_report(group)) for group in groups.values()]

        def is_pending(group: RankGroup, index: int) -> bool:
            return groups.get(group.trial) is group and (group.checkpoint.index if group.checkpoint else 0) < index

        for group, _ in awaited:
            group.request_save("stop")
        began = time.monotonic()

        def has_time() -> bool:
            if timeout is not None:
                return time.monotonic() - began < timeout
            # With several ranks, a Loop learns of the request within two steps.
            busy_at = max(max(began + 2 * group.longest_step, group.saving_at) for group, _ in awaited)
            return time.monotonic() < min(busy_at + STOP_SILENCE, began + LONGEST_DEFAULT_STOP)

        while any(is_pending(*one) for one in awaited):
            if not has_time():
                self._progress.log.add("WARNING: the last checkpoint was not committed in time. Raise stop_timeout.")
                return
            await asyncio.sleep(0.05)


def _last_awaited_report(group: RankGroup) -> int:
    if group.takes_save_requests:
        return group.report_count + 1
    return max((report.row.index or 0 for report in group.uploading.values()), default=0)
