"""The tab's endpoints that act on a run, and its list of runs. tests/browser has them behind Airflow's logins."""

import io
import tarfile
from dataclasses import replace

import pytest

from airflow_provider_xtrain.lifecycle.reopening import rewind
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, InputError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.testing import run_locally
from airflow_provider_xtrain.ui import actions
from airflow_provider_xtrain.ui.archive import Archive
from airflow_provider_xtrain.ui.checkpoints import name_of
from airflow_provider_xtrain.ui.locate import Identity, Task
from airflow_provider_xtrain.ui.run_list import RunList
from tests.browser.stories import night
from tests.support.runs import Job, claim, new_run, report

SCRIPT = """
import os, pathlib
pathlib.Path("out/empty").mkdir(parents=True)
pathlib.Path("out/model.pt").write_bytes(b"weights")
os.symlink("model.pt", "out/latest")
os.symlink("../../elsewhere", "out/outside")
"""


@pytest.fixture
def run(tmp_path):
    """A live run with two checkpoints."""

    def train(session):
        for step in (1, 2):
            report(session, {"step": step}, weights=f"of step {step}", empty="")

    run = new_run(tmp_path / "run")
    Job(run).train(train)
    run.journal.read()
    return run


def unpacked(archive):
    data = b"".join(archive)
    assert len(data) == archive.size
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {
            member.name.removeprefix(f"{archive.name}/"): member.linkname
            or member.isdir()
            or tar.extractfile(member).read()
            for member in tar
        }


def test_a_job_is_asked_to_stop_and_is_not_fenced_before_its_last_save(run):
    write_heartbeat(run.store, 1, 0, 0)
    actions.stop(run)
    assert (run.journal.state.attempt.stop_requested, run.journal.state.is_live(1)) == (True, True)


def test_a_job_without_a_heartbeat_is_stopped_in_storage(run):
    actions.stop(run)
    assert run.journal.state.attempt.outcome.cause == "stopped"
    with pytest.raises(InputError, match="already ended"):
        actions.stop(run)


def test_a_live_job_is_asked_to_finish_and_an_ended_run_finishes_at_its_last_checkpoint(run):
    write_heartbeat(run.store, 1, 0, 0)
    actions.finish(run)
    assert (run.journal.state.attempt.finish_requested, run.journal.state.result) == (True, None)

    record_outcome(run, 1, Outcome("lost", "gone"))
    actions.finish(run)
    assert run.journal.state.result["checkpoint"] == run.journal.state.kept()[-1].path


def test_a_sweep_is_not_finished_early(tmp_path):
    run = new_run(tmp_path)
    claim(run, Spec("a:b", sweep=Sweep()))
    with pytest.raises(InputError, match="single training"):
        actions.finish(run)


def test_a_checkpoint_is_named_by_its_folder_and_never_by_a_path_or_a_uri(run):
    checkpoint = run.journal.state.kept()[0]
    assert actions.find_checkpoint(run, name_of(checkpoint)) == checkpoint
    for name in (checkpoint.path, run.uri_of(checkpoint.path), ""):
        with pytest.raises(InputError, match="no longer keeps"):
            actions.protect(run, name)


def test_a_download_has_the_checkpoints_files(run):
    assert unpacked(Archive(run, run.journal.state.kept()[0])) == {"weights": b"of step 1", "empty": b""}


def test_a_scripts_download_is_its_working_folder_without_links_that_leave_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    result = run_locally(script="train.py", code_dir=tmp_path / "code", storage=tmp_path / "run")
    run = Run(result["run_uri"], Access())

    expected = {"out": True, "out/empty": True, "out/model.pt": b"weights", "out/latest": "model.pt"}
    assert unpacked(Archive(run, run.journal.state.kept()[-1])) == expected


def test_the_download_of_an_altered_file_never_reaches_its_end(run):
    checkpoint = run.journal.state.kept()[0]
    run.store.write(f"{checkpoint.path}/weights", b"of step 9")
    with pytest.raises(DamagedCheckpointError, match="altered"):
        list(Archive(run, checkpoint))


def test_a_download_sends_no_file_from_outside_the_run(run, tmp_path):
    checkpoint = run.journal.state.kept()[0]
    (tmp_path / "other").write_text("of step 1")
    with pytest.raises(DamagedCheckpointError, match="leads out"):
        Archive(run, replace(checkpoint, files={"a": {"size": 9, "stored": "../../../../../../other"}}))

    file = tmp_path / "run/gen-1" / checkpoint.path / "weights"
    file.unlink()
    file.symlink_to(tmp_path / "other")
    with pytest.raises(DamagedCheckpointError, match="leads out"):
        Archive(run, checkpoint)


def nights(storage, count):
    tasks = []
    for number in range(count):
        identity = Identity("models", f"night-{number}", "train")
        story = night(task_uri(str(storage), **vars(identity)), {"lr": 0.01 * (number + 1)}, steps=10)
        story.end(Outcome("stopped", "by a person"))
        tasks.append(Task(identity, "failed", {"run_uri": story.run.uri}))
    return tasks


def test_the_list_fills_over_several_requests_and_then_reads_only_what_changed(tmp_path, monkeypatch):
    tasks, run_list = nights(tmp_path, 20), RunList()
    assert run_list.view(tasks, seconds=0)["unread"] == 4
    assert [row["run_id"] for row in run_list.view(tasks)["runs"]] == [task.identity.run_id for task in tasks]

    read, folders = FolderStore.read, set()
    monkeypatch.setattr(FolderStore, "read", lambda self, key: folders.add(self.uri) or read(self, key))
    run_list.view([replace(tasks[0], state="queued"), *tasks[1:]])
    assert folders == {tasks[0].pointer["run_uri"]}


def test_the_list_leaves_out_deleted_and_foreign_runs_and_marks_a_damaged_one(tmp_path):
    good, damaged, deleted, foreign = nights(tmp_path, 4)
    Access().open(damaged.pointer["run_uri"]).delete_file("journal/000002.json")
    Access().open(deleted.pointer["run_uri"]).delete("journal")

    rows = RunList().view([good, damaged, deleted, replace(foreign, pointer=good.pointer)])["runs"]
    assert [(row["run_id"], row["status"]) for row in rows] == [("night-0", "stopped"), ("night-1", "unreadable")]
    assert (rows[0]["settings"]["config.lr"], rows[0]["best"]) == (0.01, pytest.approx(2.9145, abs=1e-3))


@pytest.mark.parametrize(("clicked", "loss"), [(0, 0.9), (1, 0.5), (2, 40), (None, 0.5)])
def test_a_rewind_among_checkpoints_of_one_step_goes_to_the_clicked_or_the_last_sound_one(tmp_path, clicked, loss):
    def train(session):
        for value in (0.9, 0.5, 40):
            report(session, {"epoch": 1, "loss": value}, weights=value)

    run = new_run(tmp_path / "run")
    Job(run, Spec("a:b", keep_checkpoints=3)).train(train)
    record_outcome(run, 1, Outcome("stopped", "by a person"))

    if clicked is None:
        rewind(run, step=1)
    else:
        actions.rewind(run, name_of(run.journal.read().kept()[clicked]), None)

    assert run.journal.read().kept()[-1].metrics["loss"] == loss
