"""Every release opens and resumes the runs in tests/fixtures. Never change one: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from airflow_provider_xtrain import download_checkpoint, read_metrics
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.decide import Try, decide
from airflow_provider_xtrain.run.journal.entries import FORMAT, Released, from_json, to_json
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.snapshot import SNAPSHOT, load_snapshot
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.values import encode
from tests.support.runs import Job, claim, new_run, report, stored_entries

SPEC = Spec("train:main", {"lr": 0.1, "epochs": 8}, num_workers=2, metric="loss")


@pytest.fixture(params=[1])
def folder(request, tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / f"fixtures/format-{request.param}", tmp_path / "task")


def test_a_stored_run_opens(folder, tmp_path):
    run = new_run(folder)
    state = run.journal.read()
    assert [attempt.outcome.cause for attempt in state.attempts] == ["user_error", "stopped"]
    assert [checkpoint.step for checkpoint in state.kept()] == [2, 3, 4, 5]
    assert state.pins == [state.kept()[1].path]
    best = download_checkpoint(run.uri_of(state.kept()[0].path), tmp_path / "best")
    assert (best / "shard-1.txt").read_text() == "step 2, rank 1"
    assert [str(row["loss"]) for row in read_metrics(run.uri)] == ["0.9", "0.2", "nan", "0.5", "0.4", "99.0"]
    Path(run.uri, SNAPSHOT).unlink()
    assert new_run(folder).journal.read() == state


def test_a_stored_run_resumes(folder):
    def train(session):
        found = (session.start_folder() / f"shard-{session.rank_info.rank}.txt").read_text()
        report(session, {"step": 6, "loss": 0.3}, model="step 6")
        return found

    run = new_run(folder)
    assert decide(run.journal.read(), "gone", Try(SPEC, "new code", 3)).reason.startswith("Resuming from step 5")
    assert Job(run, SPEC).train(train, ranks=2) == ["step 5, rank 0", "step 5, rank 1"]
    assert [checkpoint.step for checkpoint in run.journal.read().kept()] == [2, 3, 5, 6]
    assert [row["step"] for row in read_metrics(run.uri)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("fixtures/format-1*/gen-1")), ids=lambda path: path.parent.name
)
def test_entries_are_written_with_the_keys_and_values_that_the_release_wrote(path):
    entries = stored_entries(Run(str(path), Access()))

    assert len(entries) >= 5
    for stored in entries:
        written = json.loads(encode(to_json(from_json(stored))))
        spec, stored_spec = written.pop("spec", {}), stored.pop("spec", {})
        assert stored.items() <= written.items()
        assert {name: spec[name] for name in stored_spec if name != "sweep"}.items() <= stored_spec.items()


def test_a_snapshot_with_other_fields_is_ignored():
    store = Access().open(str(Path(__file__).parents[1] / "fixtures/format-1-snapshot"))

    assert load_snapshot(store) is None


def test_a_job_of_an_earlier_release_can_read_all_that_is_written_while_it_runs(tmp_path):
    run = new_run(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2-script", tmp_path / "task"))
    run.journal.append(lambda _: Released(attempt=1))
    claim(run)

    assert [entry["format"] for entry in stored_entries(run)[-2:]] == [1, FORMAT]


def test_a_stored_run_that_was_continued_and_rewound_opens_and_resumes(tmp_path):
    def train(session):
        found = (session.start_folder() / "model").read_text()
        report(session, {"step": 4, "loss": 0.1}, model="step 4, again")
        return found

    run = new_run(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2", tmp_path / "task"))
    state = run.journal.read()
    assert {entry["format"] for entry in stored_entries(run)} == {1, 2}
    assert ([checkpoint.step for checkpoint in state.kept()], [checkpoint.step for checkpoint in state.abandoned]) == (
        [1, 2, 3],
        [5, 6],
    )
    assert (state.result, state.diverged) == (None, {})  # it was rewound to before its divergence
    assert state.protected == {state.kept()[0].path: ["user"]}
    assert state.earlier_results[0] == state.kept()[1].path

    assert Job(run, state.spec).train(train) == ["step 3"]
    assert [row["loss"] for row in read_metrics(run.uri)] == [3, 2, 1, 0.1]
