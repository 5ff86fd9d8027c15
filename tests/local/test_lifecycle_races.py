"""Rewinds, continuations, prunes and deletions of one run race, one request at a time, and some of them crash."""

import hashlib
import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from airflow_provider_xtrain.checkpoint.deletion import delete_checkpoint
from airflow_provider_xtrain.checkpoint.protection import protect
from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.checkpoint.retention import training_result
from airflow_provider_xtrain.cli.prune import make_plan
from airflow_provider_xtrain.lifecycle.catalog import StoredRun, find_under
from airflow_provider_xtrain.lifecycle.deletion import delete_run
from airflow_provider_xtrain.lifecycle.reopening import reopen, rewind
from airflow_provider_xtrain.lifecycle.summary import summaries_under
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import FencedError, InputError, RunDeletedError
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Finished, Prune
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.runtime.coordinator.run_writer import RunWriter
from tests.support.contracts import Turns
from tests.support.runs import claim_entry
from tests.support.taps import WRITES, Crash, Tapped

SPEC = Spec("a:b", keep_checkpoints=3)
FILES = {"model": {"size": 1, "sha256": hashlib.sha256(b"x").hexdigest()}}


class FileByFile(Tapped):
    """Deletes a folder as S3 does: its files go one at a time, in any order."""

    def __init__(self, chance, **taps):
        super().__init__(**taps)
        self._chance = chance

    def open(self, uri):
        store = super().open(uri)

        def delete(folder):
            names = sorted(store.files(folder))
            for name in self._chance.sample(names, len(names)):
                store.delete_file(f"{folder}/{name}".lstrip("/"))

        store.delete = delete
        return store


def attempt(run, steps):
    """What a try and its job write."""

    def make_claim(now):
        is_open = now.result is None and not now.closed
        return claim_entry(SPEC, attempt=len(now.attempts) + 1) if is_open else None

    claim = run.journal.append(make_claim)
    if claim:
        writer = RunWriter(run, claim.attempt)
        writer.delete(writer.leftovers())
        first = max((checkpoint.step for checkpoint in run.journal.state.kept()), default=0) + 1
        for step in range(first, first + steps):
            path = f"attempts/{claim.attempt}/checkpoints/{step}"
            run.store.write(f"{path}/model", b"x")
            writer.delete(writer.write_commit(Checkpoint(path, FILES, {}, step, step)))
        run.journal.append_as(claim.attempt, lambda now: Finished(training_result(now, None)))


class Race:
    def __init__(self, folder, seed):
        self.folder, self.uri, self.seed = str(folder), f"{folder}/train/gen-1", seed
        self.protected, self.was_reopened, self.was_deleted = [], False, False
        run = Run(self.uri, Access())
        attempt(run, 3)
        self.checkpoints = [run.uri_of(checkpoint.path) for checkpoint in run.journal.state.kept()]

    def rewinds(self, run):
        if run.journal.read().attempts:
            rewind(run, 1)
            self.was_reopened = True
            attempt(run, 4)

    def continues(self, run):
        attempts = len(run.journal.read().attempts)
        if attempts:
            reopen(run, attempts)
            if run.journal.state.reopenings:
                attempt(run, 4)

    def protects(self, run):
        uri = self.checkpoints[self.seed % 3]
        protect(uri, run.access)
        self.protected.append(uri)

    def prunes(self, run):
        folders = run.checkpoint_folders(attempt.number for attempt in run.journal.read().attempts)

        def make_entry(state):
            return Prune([], list(make_plan(state, folders, 1, False).reasons)) if state.attempts else None

        entry = run.journal.append(make_entry)
        for path in entry.dropped if entry else ():
            delete_checkpoint(run, path)

    def deletes(self, run):
        """As `keep_runs` would: only the run as it first finished is old enough."""
        state = run.journal.read()
        if state.deleted or (state.attempts and not state.reopenings):
            self.was_deleted |= delete_run(StoredRun(f"{self.folder}/train", [run])) is None

    def run(self):
        chance = random.Random(self.seed)
        actors = chance.sample([self.rewinds, self.continues, self.protects, self.prunes, self.deletes], 2)
        actors.append(self.deletes)
        turns = Turns(self.seed, len(actors))
        plans = [(chance.choice([0, 0, 15, 25, 35]), chance.choice([None, chance.randint(1, 14)])) for _ in actors]

        def act(place):
            (delay, last_write), writes = plans[place], Counter()

            def before(method, _):
                for _ in range(1 + delay * (method == "create" and not writes)):  # so that its view is out of date
                    turns.wait(place)

            def after(method, _):
                if method in WRITES:
                    writes.update("w")
                    if writes["w"] == last_write:
                        raise Crash

            try:
                with suppress(Crash, FencedError, RunDeletedError):
                    actors[place](Run(self.uri, FileByFile(random.Random(place), before=before, after=after)))
            except InputError as refusal:
                return str(refusal)
            finally:
                turns.leave()
            return ""

        with ThreadPoolExecutor(len(actors)) as pool:
            return list(pool.map(act, range(len(actors))))


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in range(0, 120, 30)], ids=str)
def test_no_kept_checkpoint_is_lost_and_no_run_looks_damaged(tmp_path, seeds, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("airflow_provider_xtrain.run.journal.journal.SNAPSHOT_EVERY", 3)
    endings = Counter()
    for seed in seeds:
        race = Race(tmp_path / str(seed), seed)
        refusals = race.run()

        assert not [refusal for refusal in refusals if "is missing" in refusal or "damaged" in refusal], seed
        summaries = summaries_under(race.folder, Access())
        assert [summary["status"] for summary in summaries] != ["unreadable"], seed
        if summaries:
            run = Run(race.uri, Access())
            state = run.journal.read()
            kept = [run.uri_of(checkpoint.path) for checkpoint in (*state.kept(), *state.abandoned)]
            for uri in {*kept, *race.protected, race.checkpoints[-1]}:  # the last is the first result's
                CheckpointRef.find(uri, Access()).download(Access(), None)
            assert not race.was_deleted, seed
        else:
            assert not race.protected, seed
            assert not race.was_reopened, seed
            for unfinished in find_under(race.folder, Access()).runs():
                assert delete_run(unfinished) is None
            assert not Access().open(race.uri).files("attempts"), seed
        endings[bool(summaries)] += 1
    assert min(endings[True], endings[False]) >= 3


@pytest.mark.parametrize("steps", [1, 3])
def test_a_new_run_loses_nothing_to_the_slower_of_two_deletions(tmp_path, monkeypatch, steps):
    """Before each request of the slow deletion in turn, another deletion runs to its end and a new run trains."""
    monkeypatch.setattr("os.fsync", lambda _: None)

    def race(folder, overtaken_at):
        attempt(Run.newest(folder, Access()), 3)
        requests, new_runs = [], []
        has_begun = False

        def overtake(method, _):
            if not has_begun:
                return
            requests.append(method)
            if len(requests) == overtaken_at:
                for old in find_under(folder, Access()).runs():
                    delete_run(old)
                new_runs.append(Run.newest(folder, Access()))
                attempt(new_runs[0], steps)

        slow = Run(f"{folder}/gen-1", FileByFile(random.Random(0), before=overtake))
        slow.journal.read()
        has_begun = True
        delete_run(StoredRun(folder, [slow]))
        return new_runs

    for overtaken_at in itertools.count(1):
        folder = str(tmp_path / str(overtaken_at) / "train")
        if not race(folder, overtaken_at):
            break
        run = Run.newest(folder, Access())
        state = run.journal.read()
        assert state.result is not None, overtaken_at
        assert [run.store.read(f"{saved.path}/model") for saved in state.kept()] == [b"x"] * steps, overtaken_at
    assert overtaken_at > 10
