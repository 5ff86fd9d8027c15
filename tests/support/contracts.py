"""What must hold on every kind of storage. A subclass gives the fixtures `uri` and `access`."""

import io
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from airflow_provider_xtrain.run.errors import FencedError
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Commit, Pin, from_json
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.state import State
from tests.support.runs import claim, stored_entries
from tests.support.taps import WRITES, Crash, Tapped


def commit(run, attempt, step, keep=2):
    """Append a checkpoint entry that has no files."""

    def make_entry(state):
        dropped = [checkpoint.path for checkpoint in state.kept()[: 1 - keep or None]]
        return Commit(Checkpoint(f"attempts/{attempt}/checkpoints/{step}", {}, {}, step, step), dropped)

    return run.journal.append_as(attempt, make_entry)


def check_history(uri, access, acknowledged):
    """Each acknowledged entry is there once, only the newest claim commits, and any reader agrees with a replay."""
    run, replayed, claims = Run(uri, access), State(), 0
    entries = stored_entries(run)
    for entry in entries:
        claims += entry["kind"] == "claim"
        assert entry["attempt"] == claims
        replayed.apply(from_json(entry))
    ids = [entry["id"] for entry in entries]
    assert len(set(ids)) == len(ids)
    assert {entry.id for entry in acknowledged} <= set(ids)
    assert run.journal.read() == replayed
    return entries


def work(run, steps, acknowledged):
    attempt = claim(run)
    with suppress(FencedError):
        for step in range(steps):
            acknowledged.append(commit(run, attempt, step))


class Turns:
    """Lets threads make one request at a time, in an order drawn from a seed."""

    def __init__(self, seed, count):
        self._random, self._left, self._waiting, self._turn = random.Random(seed), count, set(), None
        self._changed = threading.Condition()

    def wait(self, name):
        with self._changed:
            self._waiting.add(name)
            self._choose()
            assert self._changed.wait_for(lambda: self._turn == name, 60)
            self._turn = None

    def leave(self):
        with self._changed:
            self._left -= 1
            self._choose()

    def _choose(self):
        if self._waiting and len(self._waiting) == self._left:
            self._turn = self._random.choice(sorted(self._waiting))
            self._waiting.remove(self._turn)
            self._changed.notify_all()


class StorageContract:
    seeds = 3

    def test_files_come_back_as_written(self, uri, access):
        store = access.open(uri)
        assert store.read("a/one") is None
        assert store.names("a") == []
        assert store.files("a") == {}
        assert store.read_range("a/one", 0, 1) is None
        store.write("a/one", b"old")
        store.write("a/one", b"1")
        store.upload("a/deep/é +%20.bin", lambda: io.BytesIO(b"22"), 2)
        store.write("a/empty", b"")
        assert store.read("a/one") == b"1"
        assert store.names("a") == ["deep", "empty", "one"]
        assert store.names("a", after="empty") == ["one"]
        assert store.files("a") == {"one": 1, "deep/é +%20.bin": 2, "empty": 0}
        assert store.read_range("a/deep/é +%20.bin", 0, 9) == (b"22", 2)
        assert store.read_range("a/deep/é +%20.bin", 1, 2) == (b"2", 2)
        assert store.read_range("a/deep/é +%20.bin", 5, 9) == (b"", 2)
        assert store.read_range("a/empty", 0, 0) == store.read_range("a/empty", 0, 9) == (b"", 0)

    def test_deleting_a_folder_spares_one_whose_name_begins_alike(self, uri, access):
        store = access.open(uri)
        store.write("c/1/file", b"x")
        store.write("c/10/file", b"x")
        store.delete("c/1")
        store.delete("c/absent")
        assert store.files("c") == {"10/file": 1}

    def test_deleting_a_file_spares_one_whose_name_begins_alike(self, uri, access):
        store = access.open(uri)
        store.write("one", b"x")
        store.write("one.json", b"x")
        store.delete_file("one")
        store.delete_file("absent")
        assert store.files() == {"one.json": 1}
        store.delete("")
        assert store.files() == {}

    def test_it_passes_the_check_for_conditional_writes_each_time(self, uri, access):
        store = access.open(uri)
        store.check_create_once()
        store.check_create_once()
        assert store.create("slot", b"first")
        assert not store.create("slot", b"second")
        assert store.read("slot") == b"first"

    def test_racing_threads_lose_no_entry(self, uri, access):
        def append(name):
            journal = Run(uri, access).journal
            for count in range(6):
                journal.append(lambda _: Pin(f"{name}-{count}"))  # noqa: B023

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(append, range(4)))
        assert sorted(Run(uri, access).journal.read().pins) == [f"{a}-{b}" for a in range(4) for b in range(6)]

    def test_in_any_interleaving_only_the_newest_claim_commits(self, uri, access):
        for seed in range(self.seeds):
            turns, acknowledged = Turns(seed, 3), []

            def writer(name, turns=turns, acknowledged=acknowledged, seed=seed):
                try:
                    work(Run(f"{uri}/{seed}", Tapped(access, lambda *_: turns.wait(name))), 4, acknowledged)
                finally:
                    turns.leave()

            with ThreadPoolExecutor(3) as pool:
                list(pool.map(writer, range(3)))
            entries = check_history(f"{uri}/{seed}", access, acknowledged)
            assert len(entries) == 3 + len(acknowledged), seed
            assert [entry.get("step") for entry in entries[-4:]] == [0, 1, 2, 3], seed

    def test_a_crash_after_any_write_loses_nothing(self, uri, access, monkeypatch):
        monkeypatch.setattr("airflow_provider_xtrain.run.journal.journal.SNAPSHOT_EVERY", 2)
        for last in range(1, 7):  # four entries and two snapshots
            writes, acknowledged = itertools.count(1), []

            def crash(method, _, writes=writes, last=last):
                if method in WRITES and next(writes) == last:
                    raise Crash

            with pytest.raises(Crash):
                work(Run(f"{uri}/{last}", Tapped(access, after=crash)), 3, acknowledged)
            work(Run(f"{uri}/{last}", access), 1, acknowledged)
            assert check_history(f"{uri}/{last}", access, acknowledged)[-1]["attempt"] == 2

    def test_a_writer_knows_its_entry_when_the_reply_was_lost(self, uri, access):
        run, acknowledged = Run(uri, access), []
        create = run.store.create
        run.store.create = lambda key, data: create(key, data) and create(key, data)
        work(run, 3, acknowledged)
        assert len(acknowledged) == 3
        assert len(check_history(uri, access, acknowledged)) == 4
