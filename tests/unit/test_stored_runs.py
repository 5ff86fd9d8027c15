"""Every release opens and resumes the runs in tests/fixtures. Never change one: a new format gets a new folder."""

import shutil
from pathlib import Path

import pytest

from airflow_provider_xtrain import download_checkpoint, read_metrics
from airflow_provider_xtrain.run.decide import Try, decide
from airflow_provider_xtrain.run.journal import FORMAT, SNAPSHOT
from airflow_provider_xtrain.run.spec import Spec
from tests.support.runs import Job, new_run, report

SPEC = Spec("train:main", {"lr": 0.1, "epochs": 8}, num_workers=2, metric="loss")


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / f"fixtures/format-{request.param}", tmp_path / "task")


def test_a_stored_run_opens(folder, tmp_path):
    run = new_run(folder)
    state = run.journal.read()
    assert [attempt.ending.cause for attempt in state.attempts] == ["user_error", "stopped"]
    assert [one.step for one in state.kept()] == [2, 3, 4, 5]
    assert state.pins == [state.kept()[1].path]
    best = download_checkpoint(run.uri_of(state.kept()[0].path), tmp_path / "best")
    assert (best / "shard-1.txt").read_text() == "step 2, rank 1"
    assert [str(row["loss"]) for row in read_metrics(run.uri)] == ["0.9", "0.2", "nan", "0.5", "0.4", "99.0"]
    Path(run.uri, SNAPSHOT).unlink()
    assert new_run(folder).journal.read() == state


def test_a_stored_run_resumes(folder):
    def train(reporter):
        found = (reporter.start_folder() / f"shard-{reporter.seat.rank}.txt").read_text()
        report(reporter, {"step": 6, "loss": 0.3}, model="step 6")
        return found

    run = new_run(folder)
    assert decide(run.journal.read(), "gone", Try(SPEC, "new code", 3)).reason.startswith("Resuming from step 5")
    assert Job(run, SPEC).train(train, ranks=2) == ["step 5, rank 0", "step 5, rank 1"]
    assert [one.step for one in run.journal.read().kept()] == [2, 3, 5, 6]
    assert [row["step"] for row in read_metrics(run.uri)] == [1, 2, 3, 4, 5, 6]
