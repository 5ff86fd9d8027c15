"""Large transfers: bounded memory, verified ranges, and their progress."""

import io
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_xtrain.checkpoint.deletion import delete_checkpoint
from airflow_provider_xtrain.checkpoint.hashes import BLOCK, LARGE_FILE, FileHashes, block_digest
from airflow_provider_xtrain.checkpoint.local_copy import LocalCopy
from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.checkpoint.writer import upload
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, StorageError
from airflow_provider_xtrain.run.store import parts
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.run.store.parts import CONNECTIONS, MEMORY, PART, in_parallel
from airflow_provider_xtrain.runtime.coordinator import progress_log, stopping
from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.stopping import Stopping
from airflow_provider_xtrain.runtime.worker import meter
from tests.support.runs import Job, new_run, report
from tests.support.waiting import wait_for

DATA = random.Random(0).randbytes(LARGE_FILE + 3 * BLOCK + 17)
PATH = "attempts/1/checkpoints/one"


def test_one_file_uses_every_connection():
    together = threading.Barrier(CONNECTIONS)
    assert len(list(in_parallel(lambda _: together.wait(10), range(2 * CONNECTIONS), PART))) == 2 * CONNECTIONS


@pytest.mark.parametrize("size", [PART, MEMORY // 3, 2 * MEMORY])
def test_transfers_together_stay_within_the_memory(size):
    held, most, lock = [], [], threading.Lock()

    def take(number):
        with lock:
            held.append(number)
            most.append(len(held))
        return number

    def transfer(_):
        for number in in_parallel(abs, map(take, range(100)), size):
            with lock:
                held.remove(number)
            yield number

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda index: list(transfer(index)), range(5))) == [list(range(100))] * 5
    assert max(most) <= max(MEMORY // size, 1)


def test_a_transfer_that_fails_or_is_left_gives_its_memory_back():
    with pytest.raises(ZeroDivisionError):
        list(in_parallel(lambda number: 1 / number, range(-50, 50), PART))
    with pytest.raises(ZeroDivisionError):
        list(in_parallel(abs, (1 / number for number in range(-50, 50)), PART))
    with closing(in_parallel(abs, range(100), PART)) as results:
        next(results)
    assert parts._pool._used == 0


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK]), max_size=5))
def test_block_hashes_do_not_depend_on_how_the_file_is_read(sizes):
    hashes = FileHashes(with_blocks=True)
    data = DATA[: sum(sizes)]
    stream = io.BytesIO(data)
    for size in sizes:
        hashes.update(stream.read(size))
    assert hashes.block_digests == b"".join(block_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A checkpoint with one large file. `stored.copy(marks)` opens a local copy, and `stored.read` counts bytes."""

    class Stored:
        run, read = new_run(tmp_path / "run"), 0
        file, local = tmp_path / "run/gen-1" / PATH / "model", tmp_path / "copy/model"
        ref = CheckpointRef(run.uri_of(PATH), upload(run.store, PATH, {"model": (lambda: io.BytesIO(DATA), len(DATA))}))

        def copy(self, marks="first"):
            return LocalCopy(self.ref, self.run.access, self.local.parent, tmp_path / marks)

    def read_range(store, key, start, stop, real=FolderStore.read_range):
        with lock:
            made.read += stop - start
        return real(store, key, start, stop)

    made, lock = Stored(), threading.Lock()
    monkeypatch.setattr(FolderStore, "read_range", read_range)
    return made


def alter(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes([DATA[at] ^ 1]))


def test_a_range_is_fetched_and_verified_alone(stored):
    alter(stored.file, 5 * BLOCK)
    stored.copy().fetch({"model": [(BLOCK + 5, 2 * BLOCK + 5), (len(DATA) - 3, len(DATA) + 9)]})
    local = stored.local.read_bytes()
    assert (local[BLOCK : 3 * BLOCK], local[-17:], stored.read) == (DATA[BLOCK : 3 * BLOCK], DATA[-17:], 2 * BLOCK + 17)
    with pytest.raises(DamagedCheckpointError, match="altered"):
        stored.copy().fetch({"model": [(5 * BLOCK, 5 * BLOCK + 1)]})


def test_ranks_on_a_node_fetch_each_byte_once(stored):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rank: stored.copy().fetch({"model": [(rank * BLOCK, len(DATA))]}), range(4)))
    assert (stored.local.read_bytes() == DATA, stored.read) == (True, len(DATA))


def test_a_kept_copy_is_verified_again_and_only_what_is_wrong_is_fetched(stored):
    folder = stored.copy().whole_folder()
    alter(stored.local, 7 * BLOCK + 1)
    (folder / "unpacked").mkdir()
    (folder / "notes").touch()
    stored.copy("second").whole_folder()
    assert (stored.local.read_bytes() == DATA, stored.read) == (True, len(DATA) + BLOCK)
    assert list(folder.iterdir()) == [stored.local]


@pytest.mark.parametrize("content", [None, b"12345678"])
def test_without_valid_block_hashes_the_whole_file_is_verified(stored, content):
    hashes = "attempts/1/block-hashes/one"
    stored.run.store.write(f"{hashes}/model", content) if content else stored.run.store.delete(hashes)
    stored.copy().fetch({"model": [(0, 1)]})
    assert stored.local.read_bytes() == DATA
    for path in (stored.file, stored.local):
        alter(path, 9 * BLOCK)
    with pytest.raises(DamagedCheckpointError):
        stored.copy("second").fetch({"model": [(0, 1)]})


def test_block_hashes_are_deleted_with_their_checkpoint(stored):
    assert len(stored.run.store.files()) == 2
    delete_checkpoint(stored.run, PATH)
    assert stored.run.store.files() == {}


def test_too_little_disk_is_named_before_any_transfer(stored, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10 << 20, 9 << 20, 1 << 20))
    with pytest.raises(StorageError, match=r"needs 8\.8 MiB .* has 1\.0 MiB free.*TMPDIR"):
        stored.copy().whole_folder()
    assert stored.read == 0


@pytest.fixture
def held_upload(monkeypatch):
    """Checkpoints' uploads read their file, and then wait for this event."""

    def slow(store, key, source, size, real=FolderStore.upload):
        real(store, key, source, size)
        assert "/checkpoints/" not in key or released.wait(20)

    released = threading.Event()
    monkeypatch.setattr(FolderStore, "upload", slow)
    monkeypatch.setattr(meter, "TICK", 0.01)
    return released


def test_a_long_upload_is_logged_with_its_rate_and_is_progress(tmp_path, held_upload, monkeypatch):
    monkeypatch.setattr(progress_log, "PROGRESS_EVERY", 0.3)
    job, polls = Job(new_run(tmp_path)), []

    def train(session):
        report(session, {"step": 7}, **{f"shard{session.rank_info.rank}": "x" * (1 << 20)})
        if session.rank_info.rank == 0:
            wait_for(
                lambda: polls.append(job.call(Progress.poll, [])) or "2.0 MiB of" in str(polls[-1].log_lines), 10, 0.01
            )
            held_upload.set()

    assert job.train(train, ranks=2) == [None, None]
    assert "Uploading the checkpoint of step 7: 2.0 MiB of 2.0 MiB, at " in str(polls[-1].log_lines)
    assert any(
        later.silences[""].without_progress < earlier.silences[""].without_progress
        for earlier, later in pairwise(polls)
    )


@pytest.mark.parametrize(
    ("stop_timeout", "is_moving", "commits_it"), [(None, True, 1), (None, False, 0), (0.05, True, 0)]
)
def test_a_stop_waits_while_the_save_moves_unless_it_has_a_timeout(
    tmp_path, held_upload, monkeypatch, stop_timeout, is_moving, commits_it
):
    monkeypatch.setattr(stopping, "STOP_SILENCE", 0.4)
    monkeypatch.setattr(meter, "SILENCE_LIMIT", 60 * is_moving)
    run = new_run(tmp_path)
    job = Job(run)

    def train(session):
        report(session, {}, model=1)
        if commits_it:
            threading.Timer(1, held_upload.set).start()
        job.call(Stopping.save_before_stop, stop_timeout)
        committed = len(run.journal.read().kept())
        held_upload.set()
        return committed

    assert job.train(train) == [commits_it]
