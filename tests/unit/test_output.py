import errno
import io
from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.run.errors import StorageError
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.runtime.driver.output import Output
from tests.support.runs import new_run
from tests.support.taps import Tapped


def test_output_reaches_the_storage_though_the_drivers_disk_is_full(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    chunks = Chunks(new_run(tmp_path).store, 1, "log")
    output = Output(chunks)
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", SimpleNamespace(buffer=SimpleNamespace(write=full)))
        output.follow(io.BytesIO(b"one\ntwo\n"))
    output.flush()

    assert chunks.read(1) == b"one\ntwo\n"


def test_a_chunk_that_cannot_be_written_is_written_later_or_counted_as_lost(tmp_path):
    def down(*_):
        raise StorageError("S3 is down")

    access = Tapped(before=down)
    chunks = Chunks(access.open(str(tmp_path)), 1, "log")
    output = Output(chunks)
    output.write(b"one\n")
    with pytest.raises(StorageError):
        output.flush()
    output.write(b"two\n")
    assert output.finish() == 8

    access.before = None
    assert (output.finish(), list(chunks.read_all())) == (0, [b"one\n", b"two\n"])
