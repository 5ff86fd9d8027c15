"""What a function leaves in its working folder is stored with checksums, by the real coordinator and sessions."""

import pytest

from airflow_provider_xtrain import download_checkpoint
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, StorageError
from tests.support.runs import Job, new_run
from tests.support.scripts import texts_in
from tests.support.waiting import wait_for

ARTIFACTS = "attempts/1/artifacts"


@pytest.fixture
def job(tmp_path):
    return Job(new_run(tmp_path / "run"), Spec("a:b", keep_artifacts=True))


@pytest.fixture
def leave(tmp_path):
    """Writes files to a working folder of the rank's own, as if each rank had a node."""

    def write(session, **files):
        folder = tmp_path / f"{session.rank_info.group_id}-{session.rank_info.rank}"
        folder.mkdir()
        session.use_working_folder(folder)
        for name, text in files.items():
            (folder / name).write_text(text)

    return write


def downloaded(job, target):
    return texts_in(download_checkpoint(job.run.uri_of(ARTIFACTS), target))


def test_an_altered_artifact_is_refused(job, leave, tmp_path):
    assert job.train(lambda session: leave(session, model="right")) == [None]
    job.run.store.write(f"{ARTIFACTS}/model", b"wrong")

    with pytest.raises(DamagedCheckpointError):
        downloaded(job, tmp_path / "out")


def test_nodes_that_leave_different_files_of_one_name_store_one_of_them(job, leave, tmp_path):
    def train(session):
        rank = session.rank_info.rank
        leave(session, log=f"of rank {rank}", **{f"shard{rank}": "weights"})

    assert job.train(train, ranks=3) == [None] * 3
    files = downloaded(job, tmp_path / "out")

    assert files.pop("log") in ("of rank 0", "of rank 1", "of rank 2")
    assert files == {"shard0": "weights", "shard1": "weights", "shard2": "weights"}


def test_restarted_workers_replace_what_failed_ones_left(job, leave, tmp_path):
    def fail(session):
        leave(session, log="first", dump="stack")
        raise ValueError("boom")

    job.train(fail)
    assert downloaded(job, tmp_path / "failed") == {"log": "first", "dump": "stack"}
    job.train(lambda session: leave(session, log="second"))
    assert downloaded(job, tmp_path / "finished") == {"log": "second", "dump": "stack"}


def test_ranks_that_share_a_folder_and_fail_in_turn_keep_what_each_has_left(job, tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()

    def fail(session):
        session.use_working_folder(folder)
        rank = session.rank_info.rank
        if rank == 1:
            wait_for(lambda: job.run.store.read(f"{ARTIFACTS}/dump0"))
        (folder / f"dump{rank}").write_text("stack")
        raise ValueError("boom")

    job.train(fail, ranks=2)
    assert downloaded(job, tmp_path / "out") == {"dump0": "stack", "dump1": "stack"}


def start_an_upload_that_fails(session):
    def upload(_):
        raise StorageError("the disk is full")

    session.report_with_upload({}, ["model"], upload)


class TensorOfALostGpu:
    def tolist(self):
        raise RuntimeError("CUDA error")

    item = tolist


def log_what_cannot_be_read(session):
    session.log(1, {"loss": TensorOfALostGpu()})


@pytest.mark.parametrize("before_failure", [start_an_upload_that_fails, log_what_cannot_be_read])
def test_a_failed_function_keeps_its_artifacts_whatever_else_fails(job, leave, tmp_path, before_failure):
    def fail(session):
        leave(session, dump="stack")
        before_failure(session)
        raise ValueError("boom")

    (outcome,) = job.train(fail)

    assert "boom" in outcome.message
    assert downloaded(job, tmp_path / "out") == {"dump": "stack"}
