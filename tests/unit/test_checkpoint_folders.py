"""A checkpoint folder comes back as it was saved, or is not committed."""

import os
import pickle
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_xtrain import download_checkpoint, read_metrics
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import InputError, StorageError
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.runtime.coordinator import progress
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.worker import staging, uploader
from tests.support.runs import Job, new_run, report
from tests.support.waiting import wait_for

NAMES = st.text("ab .%#?+=:*\\é模", min_size=1, max_size=6).filter(lambda name: name not in (".", ".."))
TREES = st.recursive(st.binary(max_size=20), lambda inner: st.dictionaries(NAMES, inner, max_size=3), max_leaves=8)


def write(path, tree):
    if isinstance(tree, bytes):
        return path.write_bytes(tree)
    path.mkdir()
    return [write(path / name, child) for name, child in tree.items()]


def read(path):
    return path.read_bytes() if path.is_file() else {child.name: read(child) for child in path.iterdir()}


def round_trip(run, folder, background=True):
    outcomes = Job(run, Spec("a:b", background_upload=background)).train(lambda session: session.report({}, folder))
    assert outcomes == [None]
    return Job(run).train(lambda session: read(session.start_folder()))[0]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(NAMES, TREES, max_size=4), st.booleans())
def test_any_tree_of_files_and_empty_folders_comes_back(tree, background):
    tree = {**tree, "model": b"weights"}
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "saved")
        write(folder, tree)
        run = new_run(Path(root, "run"))
        assert round_trip(run, folder, background) == tree
        assert read(download_checkpoint(run.uri_of(run.journal.read().kept()[0].path), Path(root, "copy"))) == tree


def test_links_are_stored_as_content_and_a_loop_of_links_is_not_followed(tmp_path):
    write(tmp_path / "outside", {"vocab": b"v"})
    folder = tmp_path / "saved"
    write(folder, {"e1": {"w": b"w"}})
    links = {"best": "e1", "latest": ".", "e1/up": "..", "gone": "nowhere", "shared": "../outside", "last": "e1/w"}
    for name, target in links.items():
        (folder / name).symlink_to(target)

    expected = {"e1": {"w": b"w"}, "best": {"w": b"w"}, "shared": {"vocab": b"v"}, "last": b"w"}
    assert round_trip(new_run(tmp_path / "run"), folder) == expected


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("new", [b"sho", b"other values"])
def test_a_file_that_changes_while_it_is_read_is_never_committed(tmp_path, monkeypatch, background, new):
    folder = tmp_path / "saved"
    write(folder, {"model.pt": b"first values"})
    os.utime(folder / "model.pt", (1, 1))
    owner, name = (shutil, "copyfile") if background else (FolderStore, "upload")

    def rewriting(*arguments, real=getattr(owner, name)):  # noqa: B008
        if "model.pt" in str(arguments[1]):
            (folder / "model.pt").write_bytes(new)
        return real(*arguments)

    monkeypatch.setattr(owner, name, rewriting)
    run = new_run(tmp_path / "run")
    [outcome] = Job(run, Spec("a:b", background_upload=background)).train(lambda session: session.report({}, folder))
    assert (outcome.cause, "model.pt changed" in outcome.message, run.journal.read().kept()) == ("user_error", True, [])


def failing(monkeypatch, method, part, error):
    def fail(store, key, *arguments, real=getattr(FolderStore, method), **named):  # noqa: B008
        if part in key:
            raise error
        return real(store, key, *arguments, **named)

    monkeypatch.setattr(FolderStore, method, fail)


def test_a_denied_upload_fails_at_once_on_every_rank(tmp_path, monkeypatch):
    failing(monkeypatch, "upload", "/checkpoints/", InputError("That request needs the permission s3:PutObject."))
    outcomes = Job(new_run(tmp_path)).train(lambda session: report(session, {}, model=1), ranks=2)
    assert [(outcome.remedy, "s3:PutObject" in outcome.message) for outcome in outcomes] == [("person", True)] * 2


def test_metrics_that_cannot_be_stored_cost_no_commit_and_are_stored_later(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    job = Job(run)
    with monkeypatch.context() as patch:
        failing(patch, "write", "/metrics/", StorageError("S3 is down"))
        assert job.train(lambda session: report(session, {"step": 1}, model=1)) == [None]
    assert len(run.journal.read().kept()) == 1
    job.call(Commits.close, False)
    assert read_metrics(run.uri) == [{"step": 1}]


def test_a_clean_up_that_fails_costs_no_result(tmp_path, monkeypatch):
    run = new_run(tmp_path)
    Job(run)
    failing(monkeypatch, "names", "/checkpoints", StorageError("S3 is down"))
    job = Job(run)
    assert job.train(lambda session: report(session, {}, model=1)) == [None]
    assert job.call(Commits.close, True) is None


def test_the_log_names_the_ranks_that_have_not_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "REPORT_WAIT_WARNING", 0)
    job, logs = Job(new_run(tmp_path)), []

    def train(session):
        if session.rank_info.rank == 1:
            wait_for(lambda: logs.append(job.log()) or "for ranks [1], which have not reported" in logs[-1], 10, 0.01)
        session.report({})

    assert job.train(train, ranks=2) == [None, None]


@pytest.mark.parametrize("shared", [{}, {"model": "the same"}])
def test_what_a_rank_gets_back_does_not_grow_with_the_ranks(tmp_path, shared):
    def train(session):
        rank = session.rank_info.rank
        report(session, {"rank": rank}, **{f"s{rank:02}": 1}, **shared)

    def largest_answer(ranks):
        job, sizes = Job(new_run(tmp_path / str(ranks))), []

        def call(method, *arguments, real=job.call):
            answer = real(method, *arguments)
            sizes.append(len(pickle.dumps(answer)))
            return answer

        job.call = call
        job.train(train, ranks)
        return max(sizes)

    assert largest_answer(24) <= largest_answer(2) + 8


def test_a_missing_file_of_code_dir_is_pointed_to(tmp_path, monkeypatch):
    write(tmp_path / "code", {"vocab.txt": b"a b"})
    monkeypatch.setenv("XTRAIN_CODE_DIR", str(tmp_path / "code"))
    monkeypatch.chdir(tmp_path)
    job = Job(new_run(tmp_path / "run"))
    found, absent = (job.train(lambda _, name=name: Path(name).read_text())[0] for name in ("vocab.txt", "other.txt"))
    assert ("XTRAIN_CODE_DIR" in found.message, "XTRAIN_CODE_DIR" in absent.message) == (True, False)


def test_a_rank_cannot_delete_a_shared_folder_while_another_still_copies_it(tmp_path, monkeypatch):
    folder = tmp_path / "shared"
    write(folder, {"model": b"weights"})
    deleted = threading.Event()

    def stage_late(*arguments):
        deleted.wait(0.3)
        return staging.stage(*arguments)

    def train(session):
        session.report({}, folder)
        shutil.rmtree(folder, ignore_errors=True)
        deleted.set()

    monkeypatch.setattr(uploader, "stage", stage_late)
    run = new_run(tmp_path / "run")

    assert Job(run).train(train, ranks=2) == [None, None]
    assert Job(run).train(lambda session: read(session.start_folder())) == [{"model": b"weights"}]
