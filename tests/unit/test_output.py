import errno
import io
from types import SimpleNamespace

from airflow_provider_xtrain.run.chunks import Chunks
from airflow_provider_xtrain.runtime.driver.output import Output
from tests.support.runs import new_run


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
