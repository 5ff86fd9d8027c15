"""Races and crashes are in tests/support/contracts.py, which runs on each kind of storage."""

import json
import random
from hashlib import sha256
from pathlib import Path

import pytest

from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import FencedError, InputError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import (
    FORMAT,
    Closed,
    Damaged,
    Delivered,
    Diverged,
    Ended,
    Finished,
    Pin,
    Prune,
    Reopened,
    Restart,
    Trial,
    TrialUpdate,
)
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.journal import SNAPSHOT_EVERY, Journal, entry_key
from airflow_provider_xtrain.run.journal.snapshot import SNAPSHOT
from airflow_provider_xtrain.run.journal.state import State
from airflow_provider_xtrain.run.store import Access, Store
from airflow_provider_xtrain.run.values import encode
from tests.support.contracts import commit
from tests.support.runs import claim, new_run, store_entry
from tests.support.taps import Tapped


@pytest.fixture
def run(tmp_path):
    run = new_run(tmp_path)
    claim(run)
    return run


def reopened(run):
    return Run(run.uri, Access())


def edit(run, number, **fields):
    path = Path(run.uri, entry_key(number))
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


@pytest.mark.parametrize(
    "fence",
    [
        claim,
        lambda run: run.journal.append(lambda _: Closed()),
        lambda run: record_outcome(run, 1, Outcome("lost", "gone")),
    ],
)
def test_a_fenced_attempt_writes_nothing(run, fence):
    fence(reopened(run))
    with pytest.raises(FencedError):
        commit(run, 1, step=1)
    assert reopened(run).journal.read().length == 2


def test_someone_elses_entry_is_taken_into_account_and_does_not_fence(run):
    reopened(run).journal.append(lambda _: Pin("a"))
    assert run.journal.append_as(1, lambda state: Damaged("", list(state.pins))).paths == ["a"]


def test_an_old_view_is_no_reason_to_write_nothing(run):
    first, second = reopened(run), reopened(run)
    first.journal.read(), second.journal.read()
    claim(run)
    commit(first, 2, step=1)
    record_outcome(second, 2, Outcome("lost", "gone"))
    assert run.journal.read().attempt.outcome.cause == "lost"


def test_the_first_outcome_stands(run):
    record_outcome(reopened(run), 1, Outcome("user_error", "first"))
    record_outcome(run, 1, Outcome("lost", "second"))
    assert reopened(run).journal.read().attempt.outcome.message == "first"


@pytest.mark.parametrize("harm", ["none", "missing", "old", "cut", "empty", "altered", "other shape", "newer"])
def test_the_snapshot_changes_no_answer(run, harm):
    path, versions = Path(run.uri, SNAPSHOT), []
    for step in range(2 * SNAPSHOT_EVERY + 3):
        commit(run, 1, step)
        versions += [path.read_text()] if path.exists() else []
    text = versions[-1]
    assert text != versions[0]
    harmed = {
        "old": versions[0],
        "cut": text[:-40],
        "empty": "",
        "altered": text.replace("train:main", "other:main"),
        "other shape": "[1]",
        "newer": text.replace('"format":1', '"format":2'),
    }
    path.unlink() if harm == "missing" else path.write_text(harmed.get(harm, text))
    assert reopened(run).journal.read() == run.journal.state


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_holds_all_that_the_entries_do(run, seed):
    chance = random.Random(seed)
    spec = Spec("a:b", {"x": [1.5, None, "é"]}, [1, 2], sweep=Sweep({"lr": {"uniform": [0, 1]}}))
    others = [
        Pin("p"),
        Prune(["p"], ["attempts/1/checkpoints/1"]),
        Damaged("", ["attempts/1/checkpoints/2"]),
        TrialUpdate(Trial("t1", "errored", {"lr": 0.1}, error="no")),
        Restart("", "crashed", "m"),
        Ended(Outcome("stall", "m", rank=1)),
        Finished({"checkpoint": None}),
        Delivered(2, 1),
        Pin("p", "user"),
        Diverged("", "loss", 3),
        Reopened(1, [f"attempts/1/checkpoints/{step}" for step in range(2, 9)]),
    ]
    for step in range(SNAPSHOT_EVERY):
        attempt = len(run.journal.state.attempts)
        if not run.journal.state.is_live(attempt):
            claim(run, spec)
        elif chance.random() < 0.4:
            commit(run, attempt, step)
        else:
            run.journal.append(lambda _: chance.choice(others))
    replayed, access = State(), Tapped()
    for entry in run.journal.entries():
        replayed.apply(entry)
    assert Run(run.uri, access).journal.read() == replayed
    assert ("read", entry_key(1)) not in access.requests


def test_the_snapshot_of_a_release_that_knew_fewer_entries_is_not_trusted(run):
    for _ in range(SNAPSHOT_EVERY):
        run.journal.append(lambda _: Pin("p"))
    state = json.loads(run.store.read(SNAPSHOT))["state"]
    del state["pins"]
    run.store.write(SNAPSHOT, encode({"format": 1, "sha256": sha256(encode(state)).hexdigest(), "state": state}))
    assert reopened(run).journal.read() == run.journal.state


def test_a_missing_entry_is_not_taken_for_the_end(run):
    for step in range(3):
        commit(run, 1, step)
    Path(run.uri, entry_key(3)).unlink()
    with pytest.raises(InputError, match=r"000003.json is missing"):
        reopened(run).journal.read()


def test_a_damaged_entry_is_named(run, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    Path(run.uri, entry_key(1)).write_text('{"format":')
    with pytest.raises(InputError, match=r"000001.json is damaged"):
        reopened(run).journal.read()


def test_a_newer_format_is_refused(run):
    edit(run, 1, format=FORMAT + 1)
    with pytest.raises(InputError, match="Upgrade airflow-provider-xtrain"):
        reopened(run).journal.read()


def test_unknown_keys_and_kinds_are_ignored(run):
    commit(run, 1, step=1)
    store_entry(run, kind="from the future")
    edit(run, 1, colour="red", spec={"entrypoint": "train:main", "colour": "red"})
    edit(run, 2, colour="red")
    assert reopened(run).journal.read() == run.journal.state


def test_a_closed_generation_is_followed_by_the_next(tmp_path):
    for generation in range(1, 12):
        run = new_run(tmp_path)
        assert run.uri == f"{tmp_path}/gen-{generation}"
        claim(run)
        run.journal.append(lambda _: Closed())


class InMemory(dict):
    """Enough of a store for a journal too long to write to disk in a test."""

    reads = 0
    read_json = Store.read_json

    def read(self, key):
        self.reads += 1
        return self.get(key)

    def write(self, key, data):
        self[key] = data

    def create(self, key, data):
        return self.setdefault(key, data) is data

    def names(self, folder, after):
        return sorted(name for key in self if key.startswith(folder) and (name := key.split("/")[1]) > after)


def test_requests_to_resume_and_to_poll_do_not_grow_with_ten_thousand_checkpoints(tmp_path):
    run, store = new_run(tmp_path), InMemory()
    run.journal = Journal(store)
    claim(run)
    for step in range(10_017):
        commit(run, 1, step)
    store.reads, reader = 0, Journal(store)
    assert reader.read().kept()[-1].step == 10_016
    assert store.reads <= SNAPSHOT_EVERY + 3
    store.reads = 0
    reader.read()
    assert store.reads == 1


def test_snapshots_keep_up_with_a_growing_sweep(monkeypatch):
    monkeypatch.setattr("airflow_provider_xtrain.run.journal.journal.SNAPSHOT_EVERY", 100)
    store = InMemory()
    journal = Journal(store)
    for number in range(6000):
        entry = TrialUpdate(Trial(str(number // 2), "running", {}))
        journal.append(lambda _: entry)  # noqa: B023
    assert json.loads(store[SNAPSHOT])["state"]["length"] > 4000


def test_snapshots_cost_no_more_than_a_multiple_of_the_journal_over_a_thousand_attempts(tmp_path):
    run, store, written = new_run(tmp_path), InMemory(), []
    store.write = lambda _, data: written.append(len(data))
    run.journal = Journal(store)
    for _ in range(1000):
        record_outcome(run, claim(run), Outcome("user_error", "ValueError: no", "traceback " * 100))
    assert sum(written) < 4 * sum(map(len, store.values()))
