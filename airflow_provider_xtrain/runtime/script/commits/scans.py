"""When the ranks scan their working folders together, and how they all pause at one step for that.

A rank whose script has written something waits at its next optimizer step, and asks for a scan. All ranks then agree
on the first step that none has passed, and wait there. A script without an optimizer cannot pause, so its folder is
scanned while it runs.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass

from ...coordinator.rendezvous import Rendezvous
from ...worker.session import WorkerSession
from ..folder.plan import Moment
from .committer import Committer
from .events import ScriptEvents
from .gate import Position

LONGEST_PAUSE = 30.0
"""Seconds for which a rank waits at a step for the others. They may be waiting for it in a collective."""


@dataclass(frozen=True)
class _RankStatus:
    position: Position
    wants_pause: bool
    is_asked_to_save: bool


class FolderScans:
    def __init__(self, session: WorkerSession, events: ScriptEvents, committer: Committer) -> None:
        self._session = session
        self._events = events
        self._gate = events.gate
        self._committer = committer
        self._wants_pause = False
        self._save_requests_passed_on = 0
        self._scanned_together_at = time.monotonic()
        self._scanned_alone_at = time.monotonic()
        self._stepped_at = time.monotonic()
        self._steps_seen = 0
        self._place_seen = "running"
        self._polls_save_requests = False

    def run(self) -> None:
        """Scan until all ranks' scripts have ended, or one has failed. What was saved by then is still committed."""
        try:
            while True:
                self._wait_for_a_request()
                if not self._scan_together():
                    break
            self._session.wait()
        except BaseException as error:
            self._events.failure = error
            raise
        finally:
            self._gate.open_for_good(call_at_each_step=self._events.failure is not None)

    def _wait_for_a_request(self) -> None:
        call = self._session.context.coordinator.call
        rank_info = self._session.rank_info
        if self._gate.position().place not in ("running", self._place_seen):
            self._events.ask_for_scan()
        while not call(Rendezvous.wait_for_scan, rank_info, self._events.scan_number, self._poll_interval()):
            self._session.wait_for_upload(0)
            self._events.metrics.send()
            if self._is_scan_due():
                self._events.ask_for_scan()

    def _poll_interval(self) -> float:
        if self._session.rank_info.rank == 0 or self._events.saved_at_step is not None:
            return 0.25
        return 2.0

    def _is_scan_due(self) -> bool:
        """Whether to scan the folder though no hook in the script has asked, as for a stop or a deferred commit."""
        events = self._events
        now = time.monotonic()
        if events.shared.has_framework and not events.shared.reports_itself:
            self._watch_for_save_requests(now)
        if self._session.poller.save_requests > self._save_requests_passed_on or events.must_pause():
            self._wants_pause = True
            return True
        if events.shared.reports_itself or self._session.is_uploading:
            return False
        if events.shared.begun and self._gate.position().place == "running":
            # inotify misses a write through a memory map, and not every system has it.
            if now - self._scanned_alone_at > max(10.0, 300 * self._committer.scan_seconds):
                self._committer.scan_for_a_save()
                self._scanned_alone_at = time.monotonic()
            if events.saved_at_step is not None and events.budget.left() > 0:
                self._wants_pause = True
                return True
        spec = self._session.context.spec
        needs_no_pause = spec.checkpoint_marker or (spec.checkpoint_glob and not events.shared.begun)
        is_time = now - self._scanned_together_at > 100 * self._committer.scan_seconds
        return bool(needs_no_pause) and is_time and self._session.rank_info.rank == 0

    def _watch_for_save_requests(self, now: float) -> None:
        """Poll for a stop or a drain, which makes the framework save. Time the steps, so that a stop waits for one."""
        if self._session.rank_info.rank == 0 and not self._polls_save_requests:
            self._polls_save_requests = True
            self._session.poller.start()
        if self._events.shared.begun != self._steps_seen:
            if self._steps_seen:
                self._session.poller.note_step(now - self._stepped_at)
            self._steps_seen = self._events.shared.begun
            self._stepped_at = now

    def _scan_together(self) -> bool:
        """Returns whether another scan can follow."""
        statuses = self._share_status()
        positions = [status.position for status in statuses]
        has_optimizer = any(position.has_stepped for position in positions)
        is_waiting = any(position.place in ("at a step", "after a save") for position in positions)
        pauses = is_waiting or (has_optimizer and any(status.wants_pause for status in statuses))
        if pauses:
            positions = self._pause_all_ranks()
        self._events.scan_number += 1

        moment = _moment_of(positions, pauses)
        places = {position.place for position in positions}
        is_asked_to_save = any(status.is_asked_to_save for status in statuses)
        if is_asked_to_save and moment == "paused" and "at a step" in places:
            self._events.shared.framework_should_save = True
        with ExitStack() as timing:
            if moment == "paused":
                timing.enter_context(self._session.stopwatch.measure("saving"))
            self._committer.scan_and_commit(moment, positions)
        own_position = positions[self._session.rank_info.rank]
        self._gate.release(own_position, ends_pause=pauses)
        self._place_seen = "ended" if own_position.place == "ended" else "running"
        self._scanned_together_at = time.monotonic()
        return moment != "ended" and "failed" not in places

    def _share_status(self) -> list[_RankStatus]:
        save_requests = self._session.poller.save_requests
        is_asked_to_save = save_requests > self._save_requests_passed_on
        own = _RankStatus(self._gate.position(), self._wants_pause, is_asked_to_save)
        self._wants_pause = False
        self._save_requests_passed_on = save_requests
        return self._session.all_gather("scan", own)

    def _pause_all_ranks(self) -> list[Position]:
        """Returns once all have paused, one has failed, or one has waited too long."""
        self._gate.pause_at_next_step()
        positions = self._session.all_gather("scan", self._gate.position())
        running = [position for position in positions if position.has_stepped and position.place != "ended"]
        self._gate.pause_at(max((position.next_step for position in running), default=0))
        while True:
            positions = self._session.all_gather("scan", self._gate.position(timeout=0.25))
            if _all_have_paused(positions) or any(position.place == "failed" for position in positions):
                return positions
            if any(position.waited > LONGEST_PAUSE for position in positions):
                self._gate.count_from_here()
                self._session.warn("the ranks did not reach the same optimizer step, so a save's commit is put off.")
                return positions


def _all_have_paused(positions: list[Position]) -> bool:
    if any(position.place == "after a save" for position in positions):  # every rank comes to a framework's hook
        return all(position.place != "running" for position in positions)
    return all(position.is_paused for position in positions)


def _moment_of(positions: list[Position], has_paused: bool) -> Moment:
    places = {position.place for position in positions}
    if places == {"ended"}:
        return "ended"
    is_waiting = bool(places & {"at a step", "after a save"})
    if has_paused and is_waiting and _all_have_paused(positions) and "failed" not in places:
        return "paused"
    if is_waiting or any(position.has_stepped for position in positions):
        return "running"
    return "running without an optimizer"
