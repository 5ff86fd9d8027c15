"""Reads one run from storage for the tab. Each refresh fetches only what is new."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from ..run.chunks import Chunks
from ..run.entries import KUBERAY, NO_TRIAL
from ..run.folder import Run
from ..run.heartbeat import read_heartbeat
from ..run.journal import entry_key
from ..run.pod_status import read_pod_status
from ..run.state import State
from ..run.time_spent import TimeSpent, time_spent_of
from ..run.values import Json
from .curves import Curves

READING_TIME = 1.0
"""Seconds that one refresh spends on history. A long one takes several, and the page fills as they come."""

_MAX_READS = 8


class RunReader:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.lock = threading.Lock()
        self._curves: dict[int, Curves] = {}
        """By the id of their stage, which is 0 in a run without stages."""
        self.heartbeat: Json = {}
        self.pods_wait_for = ""
        self.time_spent: dict[int, TimeSpent | None] = {}
        """By attempt."""
        self._settled_attempts = 0
        self.caught_up = False
        self.damaged_chunks = 0
        self._first_entry = run.store.read(entry_key(1))
        self._attempt, self._chunk = 1, 0

    def curves_of(self, state: State) -> Curves:
        """The curves of the state's current stage."""
        return self._curves.setdefault(state.stage_id, Curves(state.claimed_spec.metric))

    def run_is_unchanged(self) -> bool:
        """False once the folder was deleted, even if another run has taken its name."""
        return self.run.store.read(entry_key(1)) == self._first_entry

    def refresh(self, seconds: float = READING_TIME) -> None:
        state = self.run.journal.read()
        attempts = len(state.attempts)
        self.curves_of(state).kept = {checkpoint.path for checkpoint in state.kept(NO_TRIAL)}
        self.heartbeat = read_heartbeat(self.run.store, attempts) if state.is_live(attempts) else {}
        is_ray_job = state.is_live(attempts) and state.attempts[-1].cluster.startswith(KUBERAY)
        self.pods_wait_for = read_pod_status(self.run.store, attempts).get("waiting_for", "") if is_ray_job else ""
        give_up = time.monotonic() + seconds
        for attempt in state.attempts[self._settled_attempts :]:
            is_live = state.is_live(attempt.number)
            heartbeat = self.heartbeat if is_live else read_heartbeat(self.run.store, attempt.number)
            self.time_spent[attempt.number] = time_spent_of(attempt, heartbeat)
            self._settled_attempts += not is_live
        self.caught_up = self._read_attempt(give_up)
        while self.caught_up and self._attempt < attempts:
            self._attempt, self._chunk = self._attempt + 1, 0
            self.caught_up = self._read_attempt(give_up)

    def _read_attempt(self, give_up: float) -> bool:
        """Whether it reached the end. The further behind it is, the more chunks it fetches at once."""
        chunks, batch = Chunks(self.run.store, self._attempt, "metrics"), 1
        with ThreadPoolExecutor(_MAX_READS, thread_name_prefix="xtrain-tab") as pool:
            while True:
                for data in pool.map(chunks.read, range(self._chunk + 1, self._chunk + 1 + batch)):
                    if data is None:
                        return True
                    self._chunk += 1
                    self._take(data)
                if time.monotonic() >= give_up:
                    return False
                batch = min(batch * 2, _MAX_READS)

    def _take(self, data: bytes) -> None:
        try:
            for line in json.loads(b"[%b]" % b",".join(data.splitlines())):  # twice as fast as line by line
                if "system" not in line:
                    self._curves.setdefault(line.get("stage", 0), Curves()).add(line)
        except (ValueError, KeyError, TypeError):
            self.damaged_chunks += 1
