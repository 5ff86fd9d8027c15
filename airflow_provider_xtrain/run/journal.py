"""The append-only record of a run. Entries are numbered files, each created only if absent and never changed."""

import hashlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress

from .errors import FencedError, InputError, StorageError, XTrainError
from .state import State
from .store import Store
from .values import Json, encode

FORMAT = 1
SNAPSHOT = "snapshot.json"
SNAPSHOT_EVERY = 20

Draft = Callable[[State], Json | None]
"""Writes the next entry in view of all before it, or None to append nothing. It runs again after a lost race."""


def entry_key(number: int) -> str:
    return f"journal/{number:06d}.json"


class Journal:
    """Safe to share between threads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._state: State | None = None
        self._snapshot_length = 0
        self._lock = threading.RLock()

    @property
    def state(self) -> State:
        """The state as last read."""
        return self._state or self.read()

    def read(self) -> State:
        """The state now. Only entries not seen yet are fetched."""
        with self._lock:
            state = self._state or self._load()
            while entry := self._entry(state.length + 1):
                state.apply(entry)
            return state

    def entries(self) -> Iterator[Json]:
        """Every entry, from the first."""
        for number in range(1, self.read().length + 1):
            if entry := self._entry(number):
                yield entry

    def append(self, draft: Draft) -> Json | None:
        """Put the draft's entry in the next free slot, and return it."""
        with self._lock:
            state, nonce = self.state, uuid.uuid4().hex
            while True:
                if (fields := draft(state)) is None:
                    seen = state.length
                    if self.read().length == seen:  # a write proves the state current; writing nothing does not
                        return None
                    continue
                data = encode({"format": FORMAT, "id": nonce, "time": round(time.time(), 3), **fields})
                slot = state.length + 1
                entry = json.loads(data) if self._store.create(entry_key(slot), data) else self._entry(slot)
                if entry is None:
                    raise StorageError(f"{self._store.uri} refused to create {entry_key(slot)}, yet does not have it.")
                state.apply(entry)
                if entry["id"] == nonce:  # ours, even if the reply to the write was lost
                    self._save_snapshot(state)
                    return entry
                self.read()

    def append_as(self, attempt: int, draft: Draft) -> Json | None:
        """Append on behalf of an attempt. Raises `FencedError` unless it is the live one."""

        def fenced(state: State) -> Json | None:
            if not state.is_live(attempt) and not self.read().is_live(attempt):
                raise FencedError(f"Attempt {attempt} has ended or was replaced, so it may write no more.")
            fields = draft(state)
            return fields and {"attempt": attempt, **fields}

        return self.append(fenced)

    def _entry(self, number: int) -> Json | None:
        key = entry_key(number)
        # A filesystem whose create is exclusive but not atomic shows the file a moment before its content.
        for pause in (0, 0.05, 0.5, 2):
            time.sleep(pause)
            if (data := self._store.read(key)) is None:
                return None
            with suppress(ValueError, KeyError, TypeError):
                entry: Json = json.loads(data)
                newer = entry["format"] > FORMAT
                break
        else:
            raise InputError(f"{self._store.uri}/{key} is damaged. Restore it from a backup, or use another `storage`.")
        if newer:
            raise InputError(
                f"{self._store.uri} was written in format {entry['format']}, and this release reads up to {FORMAT}. "
                "Upgrade airflow-provider-xtrain."
            )
        return entry

    def _load(self) -> State:
        state = self._load_snapshot() or State()
        self._snapshot_length = state.length
        # Listed before reading: whatever is listed must then be reachable, or an entry between was deleted.
        names = self._store.names("journal", after=f"{state.length:06d}.json")
        last = max((int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdigit()), default=0)
        while state.length < last:
            if (entry := self._entry(state.length + 1)) is None:
                raise InputError(
                    f"{self._store.uri}/{entry_key(state.length + 1)} is missing, though later entries exist. "
                    "Restore it from a backup, and keep expiry rules away from runs."
                )
            state.apply(entry)
        self._state = state
        return state

    def _load_snapshot(self) -> State | None:
        """The snapshot only saves reading: a missing, old or damaged one changes no answer."""
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            snapshot = json.loads(self._store.read(SNAPSHOT) or b"")
            state = State.from_json(snapshot["state"])
            # Summed as this release reads it: one that knew other fields may have skipped what entries say.
            if snapshot["format"] == FORMAT and snapshot["sha256"] == _sha256(state):
                return state if self._store.read(entry_key(state.length)) else None
        return None

    def _save_snapshot(self, state: State) -> None:
        # A large state is saved more rarely, so that the cost per entry stays flat.
        size = len(state.trials) + sum(map(len, state.checkpoints.values()))
        if state.length - self._snapshot_length >= SNAPSHOT_EVERY * (1 + size // 200):
            self._snapshot_length = state.length
            with suppress(XTrainError):  # the entry is committed, whatever becomes of this
                self._store.write(SNAPSHOT, encode({"format": FORMAT, "sha256": _sha256(state), "state": state}))


def _sha256(state: State) -> str:
    return hashlib.sha256(encode(state)).hexdigest()
