"""Folders and fsspec filesystems. tests/storage holds the same contract on S3."""

import errno
import io
import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from airflow_provider_xtrain.checkpoint.writer import files_in
from airflow_provider_xtrain.run.errors import InputError, StorageError
from airflow_provider_xtrain.run.store import Access
from tests.support.contracts import StorageContract


@pytest.fixture
def access():
    return Access()


class TestFolder(StorageContract):
    seeds = 20

    @pytest.fixture
    def uri(self, tmp_path):
        return str(tmp_path / "runs")


class TestFsspec(StorageContract):
    seeds = 10

    @pytest.fixture
    def uri(self, tmp_path):
        return f"local://{tmp_path}/runs"


class Overwriting(LocalFileSystem):
    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("x", "w"), **options)


class WithoutExclusiveMode(LocalFileSystem):
    def _open(self, path, mode="rb", **options):
        if "x" in mode:
            raise NotImplementedError("File mode not supported")
        return super()._open(path, mode, **options)


def store_on(kind, folder):
    name = kind.__name__.lower()
    strip = classmethod(lambda _, path: path.removeprefix(f"{name}://"))
    fsspec.register_implementation(name, type(name, (kind,), {"_strip_protocol": strip}), clobber=True)
    return Access().open(f"{name}://{folder}")


@pytest.mark.parametrize("kind", [Overwriting, WithoutExclusiveMode])
def test_a_filesystem_without_create_if_absent_is_refused(tmp_path, kind):
    with pytest.raises(InputError, match="create-if-absent"):
        store_on(kind, tmp_path).check_create_once()


def test_a_refused_store_is_accepted_once_it_is_upgraded(tmp_path):
    with pytest.raises(InputError):
        store_on(Overwriting, tmp_path).check_create_once()
    left = (tmp_path / ".create-once").read_bytes()
    Access().open(str(tmp_path)).check_create_once()
    assert (tmp_path / ".create-once").read_bytes() == left


def test_an_unknown_scheme_is_bad_input():
    with pytest.raises(InputError, match="Correct the scheme"):
        Access().open("s4://bucket/runs")


def test_a_full_disk_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    store = Access().open(str(tmp_path))
    store.write("file", b"old")

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="No space left"):
        store.upload("file", lambda: io.BytesIO(b"new"), 3)
    with pytest.raises(StorageError, match="No space left"):
        store.create("entry", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_storage_that_is_a_file_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="must be writable"):
        Access().open(str(tmp_path / "file/runs")).check_create_once()


def test_an_unreadable_folder_is_not_left_out_of_a_checkpoint_in_silence(tmp_path, monkeypatch):
    (tmp_path / "shards").mkdir()
    scandir = os.scandir

    def failing(path):
        if str(path).endswith("shards"):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(StorageError, match="Input/output"):
        files_in(tmp_path)
