"""What a function leaves in its working folder is stored with checksums, by the real coordinator and sessions."""

import pytest

from airflow_provider_xtrain import download_checkpoint
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import DamagedCheckpointError
from airflow_provider_xtrain.runtime.common.scratch import Scratch
from tests.support.runs import Job, new_run
from tests.support.scripts import texts_in

ARTIFACTS = "attempts/1/artifacts"


@pytest.fixture
def job(tmp_path):
    return Job(new_run(tmp_path / "run"), Spec("a:b", keep_artifacts=True))


@pytest.fixture
def leave(tmp_path):
    """Writes files to a working folder of the rank's own, as if each rank had a node."""

    def write(session, **files):
        node = tmp_path / f"{session.rank_info.group_id}-{session.rank_info.rank}"
        session._scratch = Scratch("workers", node)
        folder = node / "work"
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
