"""What a node keeps between restarts, and the checkpoint that `get_checkpoint()` gives."""

import json
import pickle
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pyarrow.fs
import pytest

from airflow_provider_xtrain import read_metrics
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.runtime.worker import ray_checkpoints, staging
from airflow_provider_xtrain.runtime.worker.ray_checkpoints import CheckpointReporter, latest_checkpoint
from tests.support.runs import Job, new_run, report


class Checkpoint:
    """The two attributes of Ray's, without its import time."""

    def __init__(self, path, filesystem=None):
        self.path, self.filesystem = str(path), filesystem or pyarrow.fs.LocalFileSystem()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def downloads(monkeypatch):
    keys, real = [], FolderStore.read_range
    monkeypatch.setattr(
        FolderStore, "read_range", lambda store, key, *span: keys.append(key) or real(store, key, *span)
    )
    return keys


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "run")


def on_node(scratch):
    return sorted(path.read_text() for path in scratch.glob("*/*/checkpoints/*/*/files/*"))


def saving(*steps):
    def train(session):
        session.start_folder()
        for step in steps:
            report(session, {"step": step}, **{f"shard{session.rank_info.rank}": step})

    return train


def start_of(session):
    return [path.read_text() for path in sorted(session.start_folder().iterdir())]


@pytest.mark.parametrize("background", [True, False])
def test_a_restart_downloads_nothing_and_only_the_newest_checkpoint_is_kept(run, scratch, downloads, background):
    job = Job(run, Spec("a:b", background_upload=background))
    job.train(saving(1, 2, 3), ranks=2)
    assert on_node(scratch) == ["3", "3"]
    assert (job.train(start_of, ranks=2), downloads) == ([["3", "3"]] * 2, [])

    next(scratch.rglob("shard1")).write_text("4")
    assert (job.train(start_of, ranks=2), downloads) == ([["3", "3"]] * 2, ["shard1"])


def test_restarts_leave_no_pile(run, scratch):
    job = Job(run)
    for step in range(1, 6):
        job.train(saving(step))
    assert on_node(scratch) == ["4", "5"]  # the folder that the function was given, and the newest


def test_a_finished_trial_leaves_nothing(run, scratch):
    job = Job(run)
    assert job.train(saving(1, 2), trial="one") == [None]
    assert on_node(scratch) == []


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("switched_off", [True, False])
def test_a_nearly_full_disk_or_the_switch_keeps_nothing_and_fails_nothing(
    run, scratch, downloads, monkeypatch, background, switched_off
):
    if switched_off:
        monkeypatch.setenv("XTRAIN_NODE_CACHE", "0")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 960, 40))
    job = Job(run, Spec("a:b", background_upload=background))
    assert (job.train(saving(1, 2)), on_node(scratch)) == ([None], [])
    assert (job.train(start_of), downloads) == ([["2"]], ["shard0"])


def test_no_room_to_stage_names_both_ways_out(run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1000, 1000, 0))
    (outcome,) = Job(run).train(saving(1))
    assert ("TMPDIR" in outcome.message, "background_upload=False" in outcome.message) == (True, True)


def test_get_checkpoint_fetches_only_when_it_is_opened_and_stays_readable(run, downloads):
    def train(session):
        checkpoint = latest_checkpoint(session, Checkpoint)
        assert (bool(checkpoint), "Checkpoint(" in repr(checkpoint), downloads) == (True, True, [])
        for step in (2, 3, 4):  # retention drops it meanwhile
            report(session, {"step": step}, shard0=step)
        session.wait()
        copy = pickle.loads(pickle.dumps(checkpoint))
        report(session, {"step": 5}, shard0=5)
        session.wait()
        return type(copy), Path(copy.path, "shard0").read_text()

    Job(run).train(saving(1))
    assert Job(run).train(train) == [(Checkpoint, "1")]


def alter(run, place):
    Path(run.uri, run.journal.read().kept()[place].path, "shard0").write_text("9")


def test_code_that_catches_the_damage_does_not_start_from_zero(run):
    def train(session):
        step = 0
        with suppress(Exception):
            step = int(start_of(session)[0])
        report(session, {"step": step + 1}, shard0=step + 1)

    Job(run).train(saving(1, 2))
    alter(run, -1)
    assert Job(run, Spec("a:b", max_failures=0)).train(train) == [None]
    assert (
        [row["step"] for row in read_metrics(run.uri)]
        == [checkpoint.step for checkpoint in run.journal.read().kept()]
        == [1, 2]
    )


def test_a_failed_fall_back_loses_no_history(run):
    Job(run).train(saving(1, 2))
    alter(run, 0), alter(run, 1)
    (outcome,) = Job(run).train(start_of)
    assert (outcome.permanent, "No valid checkpoint is left (2 tried)" in outcome.message) == (True, True)
    assert ([row["step"] for row in read_metrics(run.uri)], run.journal.read().damaged) == ([1, 2], [])


def committed(run):
    newest = run.journal.read().kept()[-1]
    folder = Path(run.uri, newest.path)
    return {name: (folder / name).read_text() for name in newest.files}, newest.folders


def test_folders_that_ranks_store_and_report_in_any_mix_become_one_checkpoint(run, tmp_path):
    shared = tmp_path / "shared/empty"
    shared.mkdir(parents=True)

    def train(session):
        def upload(*_):
            (shared.parent / f"shard{rank}").write_text(str(rank))
            return Checkpoint(tmp_path / "shared")

        rank = session.rank_info.rank
        if rank < 2:
            return CheckpointReporter(session).report({}, Checkpoint(tempfile.mkdtemp()), upload=upload, is_async=True)
        return report(session, {}, local="2") if rank == 2 else session.report({})

    assert Job(run).train(train, ranks=4) == [None] * 4
    assert committed(run) == ({"shard0": "0", "shard1": "1", "local": "2"}, ["empty"])


@pytest.mark.parametrize(
    ("upload", "words"),
    [
        (lambda *_: json.loads("{"), "checkpoint_upload_fn raised JSONDecodeError"),
        (lambda *_: None, "must return a ray.train.Checkpoint"),
        (lambda *_: Checkpoint(tempfile.mkdtemp()), "holds no file"),
    ],
)
def test_a_failed_upload_function_fails_every_rank_as_the_users_error(run, upload, words):
    def train(session):
        checkpoint = Checkpoint(tempfile.mkdtemp()) if session.rank_info.rank else None
        CheckpointReporter(session).report({}, checkpoint, upload=upload, is_async=True)

    outcomes = Job(run).train(train, ranks=2)
    assert [(outcome.cause, words in outcome.message) for outcome in outcomes] == [("user_error", True)] * 2
    assert run.journal.read().kept() == []


def test_a_stored_file_that_changes_while_it_is_copied_is_not_committed(run, tmp_path, monkeypatch):
    folder = tmp_path / "own"
    folder.mkdir()
    (folder / "model").write_text("first")
    real = FolderStore.upload
    monkeypatch.setattr(
        FolderStore, "upload", lambda *all: ("/model" in all[1] and (folder / "model").write_text("x"), real(*all))
    )
    checkpoint = Checkpoint("own", pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()))
    (outcome,) = Job(run).train(lambda session: CheckpointReporter(session).report({}, checkpoint))
    assert ("own/model changed" in outcome.message, run.journal.read().kept()) == (True, [])


def upload_after(event, folder):
    def upload(checkpoint, name):
        assert event.wait(10)
        return Checkpoint(shutil.copytree(checkpoint.path, folder / name))

    return upload


@pytest.mark.parametrize("then", [shutil.rmtree, lambda folder: (folder / "model").write_text("later")])
def test_a_folder_may_change_while_its_upload_function_runs_in_the_background(run, tmp_path, then):
    def train(session):
        folder = tmp_path / "save"
        folder.mkdir()
        (folder / "model").write_text("reported")
        changed = threading.Event()
        upload = upload_after(changed, tmp_path)
        CheckpointReporter(session).report({}, Checkpoint(folder), then_delete=True, upload=upload, is_async=True)
        then(folder)
        changed.set()

    assert Job(run).train(train) == [None]
    assert committed(run) == ({"model": "reported"}, [])


def test_a_shared_folder_may_be_deleted_once_any_rank_has_reported_it_with_an_upload_function(
    run, tmp_path, monkeypatch
):
    folder = tmp_path / "save"
    folder.mkdir()
    (folder / "model").write_text("reported")
    deleted = threading.Event()

    def stage_late(*arguments, **options):
        deleted.wait(0.3)
        return staging.stage(*arguments, **options)

    def train(session):
        if session.rank_info.rank == 1:
            CheckpointReporter(session).report({}, Checkpoint(folder), upload=lambda copy, _: copy, is_async=True)
            return
        session.report({})
        shutil.rmtree(folder)
        deleted.set()

    monkeypatch.setattr(ray_checkpoints, "stage", stage_late)

    assert Job(run).train(train, ranks=2) == [None, None]
    assert committed(run) == ({"model": "reported"}, [])


@pytest.mark.parametrize(("cwd", "is_deleted"), [("disk/save/work", False), ("disk/save-2", True)])
@pytest.mark.parametrize("path", ["disk/save", "link/save"])
def test_a_folder_that_is_given_away_stays_if_the_code_runs_in_it(run, tmp_path, monkeypatch, path, cwd, is_deleted):
    for name in ("save/work", "save-2"):
        (tmp_path / "disk" / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    folder = tmp_path / path
    (folder / "model").write_text("weights")
    monkeypatch.chdir(tmp_path / cwd)

    def train(session):
        CheckpointReporter(session).report({}, Checkpoint(folder), then_delete=True)

    assert Job(run).train(train) == [None]
    assert folder.exists() != is_deleted


@pytest.mark.parametrize("only_waits", [True, False])
def test_an_asynchronous_save_is_committed_whole_or_not_at_all(run, tmp_path, only_waits):
    def train(session):
        folder = tmp_path / "save"
        folder.mkdir()
        (folder / "model").write_text("wei")
        saved = threading.Event()
        upload = (lambda checkpoint, _: saved.wait(10) and checkpoint) if only_waits else upload_after(saved, tmp_path)
        CheckpointReporter(session).report({}, Checkpoint(folder), upload=upload, is_async=True)
        (folder / "model").write_text("weights")
        (folder / ".metadata").write_text("done")
        saved.set()

    (outcome,) = Job(run).train(train)
    if only_waits:
        assert (outcome, committed(run)) == (None, ({"model": "weights", ".metadata": "done"}, []))
    else:
        assert (".metadata changed" in outcome.message, run.journal.read().kept()) == (True, [])


def test_damage_found_after_a_first_read_does_not_lead_to_a_start_from_zero(run):
    Job(run).train(saving(1))
    alter(run, 0)
    found = threading.Event()

    def train(session):
        if session.rank_info.rank:
            found.wait(10)
        session.start_reader().loaded()
        try:
            session.start_folder()
        finally:
            found.set()

    assert all(outcome.permanent for outcome in Job(run).train(train, ranks=2))
    assert len(run.journal.read().kept()) == 1


def test_a_folder_that_is_given_away_to_an_upload_function_is_deleted_after_the_next_report(run, tmp_path):
    def train(session):
        reporter, left = CheckpointReporter(session), []
        for name in ("a", "a", "b"):
            folder = tmp_path / "saves" / name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "model").write_text(name)
            reporter.report(
                {}, Checkpoint(folder), then_delete=True, upload=lambda checkpoint, _: checkpoint, is_async=True
            )
            left.append([path.name for path in folder.parent.iterdir()])
        return left

    assert Job(run).train(train) == [[["a"], ["a"], ["b"]]]
