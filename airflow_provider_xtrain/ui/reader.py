"""Reads one run from storage for the tab. Each refresh fetches only what is new."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ..run.history.chunks import Chunks
from ..run.history.time_spent import TimeSpent, time_spent_of
from ..run.journal.entries import KUBERAY, NO_TRIAL
from ..run.journal.folder import Run
from ..run.journal.journal import entry_key
from ..run.journal.state import State
from ..run.leases.heartbeat import read_heartbeat
from ..run.leases.pod_status import read_pod_status
from ..run.values import Json
from .curves import Curves

READING_TIME = 1.0
"""Seconds that one request spends on reading. A long history takes several, and the page fills as they come."""

_MAX_READS = 8

log = logging.getLogger(__name__)


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.lock = threading.Lock()
        self.heartbeat: Json = {}
        self.pods_wait_for = ""
        self.time_spent: dict[int, TimeSpent | None] = {}
        """Where each attempt's time went, by the attempt's number."""
        self.caught_up = False
        self._settled_attempts = 0
        self._first_entry = run.store.read(entry_key(1))
        self._forget_history()

    def curves_of(self, state: State) -> Curves:
        """The curves of the state's current stage."""
        return self._curves[state.stage_id]

    def run_is_unchanged(self) -> bool:
        """False once the folder was deleted, even if another run has taken its name."""
        return self.run.store.read(entry_key(1)) == self._first_entry

    def refresh(self, seconds: float = READING_TIME) -> None:
        state = self.run.journal.read()
        if state.deleted:
            return
        give_up = time.monotonic() + seconds
        self._read_heartbeats(state)
        if self._reopenings != len(state.reopenings):  # an undo changes what lines that were already read mean
            self._forget_history()
        self._follow_stages(state)
        self.caught_up = self._read_attempt(give_up)
        while self.caught_up and self._attempt < len(state.attempts):
            self._attempt += 1
            self._chunk = 0
            self.caught_up = self._read_attempt(give_up)
        if self.caught_up:
            self._show_rewinds(state)

    def _show_rewinds(self, state: State) -> None:
        for at_stage in _at_each_stage(state):
            training = self.curves_of(at_stage).training
            rewind = at_stage.rewind_since(training.attempt)
            if rewind:
                training.go_back(rewind["resumed"])

    def _forget_history(self) -> None:
        self._curves: dict[int, Curves] = {}
        """The curves of each stage, by its id. A run without stages has the id 0."""
        self._reopenings = len(self.run.journal.state.reopenings)
        self._attempt = 1
        self._chunk = 0
        self.damaged_chunks = 0

    def _read_heartbeats(self, state: State) -> None:
        self.heartbeat = {}
        self.pods_wait_for = ""
        for attempt in state.attempts[self._settled_attempts :]:
            heartbeat = read_heartbeat(self.run.store, attempt.number)
            self.time_spent[attempt.number] = time_spent_of(attempt, heartbeat)
            if not state.is_live(attempt.number):
                self._settled_attempts += 1
                continue
            self.heartbeat = heartbeat
            if attempt.cluster.startswith(KUBERAY):
                self.pods_wait_for = read_pod_status(self.run.store, attempt.number).get("waiting_for", "")

    def _follow_stages(self, state: State) -> None:
        """Make curves for new stages, and drop those of a stage that has started over."""
        current = {}
        for at_stage in _at_each_stage(state):
            kept = {checkpoint.path for checkpoint in at_stage.kept(NO_TRIAL)}
            curves = self._curves.get(at_stage.stage_id) or Curves(at_stage.claimed_spec.metric, kept)
            curves.kept = kept
            current[at_stage.stage_id] = curves
        self._curves = current

    def _read_attempt(self, give_up: float) -> bool:
        """Returns whether it reached the end. The further behind it is, the more chunks it fetches at once."""
        chunks = Chunks(self.run.store, self._attempt, "metrics")
        batch = 1
        with ThreadPoolExecutor(_MAX_READS, thread_name_prefix="xtrain-tab") as pool:
            while True:
                for data in pool.map(chunks.read, range(self._chunk + 1, self._chunk + 1 + batch)):
                    if data is None:
                        return True
                    self._take(data)
                    self._chunk += 1
                if time.monotonic() >= give_up:
                    return False
                batch = min(batch * 2, _MAX_READS)

    def _take(self, data: bytes) -> None:
        state = self.run.journal.state
        undone = state.undone_attempts
        try:
            lines = json.loads(b"[%b]" % b",".join(data.splitlines()))  # twice as fast as line by line
            if any(line.get("stage", 0) > state.length for line in lines):  # a stage has begun meanwhile
                self._follow_stages(self.run.journal.read())
            for line in lines:
                stage = line.get("stage", 0)
                if stage in self._curves and (stage, self._attempt) not in undone:
                    self._curves[stage].add(line)
        except (ValueError, KeyError, TypeError, AttributeError):
            log.debug("A chunk of the metrics of %s is damaged.", self.run.uri, exc_info=True)
            self.damaged_chunks += 1


def _at_each_stage(state: State) -> list[State]:
    return [state.at_stage(number) for number in range(len(state.stages) + 1)]
