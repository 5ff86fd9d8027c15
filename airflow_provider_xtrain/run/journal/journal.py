"""The append-only record of a run. Entries are numbered files, each created only if absent and never changed."""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ..errors import FencedError, InputError, RunDeletedError, StorageError, XTrainError
from ..logs import ignoring
from ..store import Store
from ..values import Json, encode
from .entries import FORMAT, Claim, Entry, from_json, to_json
from .snapshot import load_snapshot, save_snapshot
from .state import State

SNAPSHOT_EVERY = 20
DELETION_MARKER = ".deleted"
"""This file exists while a run's journal is being deleted, so that what is left of it does not pass for a run."""

E = TypeVar("E", bound=Entry)


def entry_key(number: int) -> str:
    return f"journal/{number:06d}.json"


class Journal:
    """Reads and appends a run's entries. Threads may share it."""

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
            while not state.deleted:
                entry = self._entry(state.length + 1)
                if entry is None:
                    break
                state.apply(entry)
            return state

    def entries(self) -> Iterator[Entry]:
        """Every entry, from the first."""
        for number in range(1, self.read().length + 1):
            entry = self._entry(number)
            if entry:
                yield entry

    def append(self, make_entry: Callable[[State], E | None]) -> E | None:
        """Write an entry to the next free number, and return it.

        `make_entry` gets the state after all earlier entries, and returns None to write nothing. If another writer
        takes the number first, it is called again with the newer state.
        """
        with self._lock:
            entry = self._append(make_entry)
            # A deletion frees the numbers, so a writer that read the journal before it could win one.
            if entry and self._was_deleted():
                self._store.delete_file(entry_key(self.state.length))
                raise RunDeletedError(f"{self._store.uri} has been deleted.")
            return entry

    def _append(self, make_entry: Callable[[State], E | None]) -> E | None:
        with self._lock:
            state = self.state
            nonce = uuid.uuid4().hex
            while True:
                entry = make_entry(state)
                if entry is None:
                    seen = state.length
                    if self.read().length == seen:  # nothing was written, so check that the state was current
                        return None
                    continue
                entry = replace(entry, id=nonce, time=round(time.time(), 3))
                if state.attempt and state.is_live(state.attempt.number) and not isinstance(entry, Claim):
                    entry = replace(entry, format=state.attempt.format)
                data = encode(to_json(entry))
                key = entry_key(state.length + 1)
                if self._store.create(key, data):
                    # Parsed again, so that this process holds the same values as any other reader.
                    stored: Entry | None = from_json(json.loads(data))
                else:
                    stored = self._entry(state.length + 1)
                if stored is None and self._was_deleted():
                    raise RunDeletedError(f"{self._store.uri} has been deleted.")
                if stored is None:
                    raise StorageError(f"{self._store.uri} refused to create {key}, yet does not have it.")
                state.apply(stored)
                if stored.id == nonce:  # our entry, even if the reply to the write was lost
                    self._save_snapshot(state)
                    return entry
                self.read()

    def append_as(self, attempt: int, make_entry: Callable[[State], E | None]) -> E | None:
        """`append`, for an attempt's job. This is the fence: it raises `FencedError` unless the attempt is live.

        A stale job cannot get past it. To write, the job must create the next number, which fails if a newer
        attempt's claim is there. It then reads that claim, and is refused here.
        """

        def if_live(state: State) -> E | None:
            if not state.is_live(attempt) and not self.read().is_live(attempt):
                raise FencedError(f"Attempt {attempt} has ended or was replaced, so it may write no more.")
            entry = make_entry(state)
            return None if entry is None else replace(entry, attempt=attempt)

        return self._append(if_live)

    def _entry(self, number: int) -> Entry | None:
        key = entry_key(number)
        # A filesystem whose create is exclusive but not atomic shows the file a moment before its content.
        for pause in (0, 0.05, 0.5, 2):
            time.sleep(pause)
            data = self._store.read(key)
            if data is None:
                return None
            with ignoring(ValueError, KeyError, TypeError):
                fields: Json = json.loads(data)
                is_newer = fields["format"] > FORMAT
                break
        else:
            raise InputError(f"{self._store.uri}/{key} is damaged. Restore it from a backup, or use another `storage`.")
        if is_newer:
            raise InputError(
                f"{self._store.uri} was written in format {fields['format']}, and this release reads up to {FORMAT}. "
                "Upgrade airflow-provider-xtrain."
            )
        return from_json(fields)

    def _load(self) -> State:
        state = load_snapshot(self._store)
        if state is None or not self._store.read(entry_key(state.length)):
            state = State()
        self._snapshot_length = state.length
        # List first, then read. A gap before the last listed entry then means that an entry was deleted.
        names = self._store.names("journal", after=f"{state.length:06d}.json")
        stems = [name.removesuffix(".json") for name in names if name.endswith(".json")]
        last = max((int(stem) for stem in stems if stem.isdigit()), default=0)
        while state.length < last:
            entry = self._entry(state.length + 1)
            if entry is None:
                break
            state.apply(entry)
        if self._is_being_deleted():
            state = State(closed=True, deleted=True)
        elif state.length < last and not self._store.names("journal"):  # a deletion has ended meanwhile
            state = State()
        elif state.length < last:
            raise InputError(
                f"{self._store.uri}/{entry_key(state.length + 1)} is missing, though later entries exist. "
                "Restore it from a backup, and keep expiry rules away from runs."
            )
        self._state = state
        return state

    def _was_deleted(self) -> bool:
        """Whether the run has been deleted since this journal read it."""
        return self._is_being_deleted() or (self.state.length > 0 and self._store.read(entry_key(1)) is None)

    def _is_being_deleted(self) -> bool:
        return self._store.read(DELETION_MARKER) is not None

    def _save_snapshot(self, state: State) -> None:
        # A large state is saved more rarely, so that the cost per entry stays flat.
        size = len(state.trials) + sum(map(len, state.checkpoints.values())) + len(state.pins) + len(state.damaged)
        size += 10 * len(state.attempts) + (len(state.attempt.restarts) if state.attempt else 0)
        if state.length - self._snapshot_length >= SNAPSHOT_EVERY * (1 + size // 200):
            self._snapshot_length = state.length
            with ignoring(XTrainError):  # the entry is already written, and the snapshot is only a cache
                save_snapshot(self._store, state)
