"""The commands that need only a run's storage."""

import json
import threading
from pathlib import Path

import pytest

from airflow_provider_xtrain.checkpoint.writer import upload
from airflow_provider_xtrain.cli import logs, main, prune
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.journal.entries import SWEEP_STATE, Checkpoint, Pin
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.runtime.coordinator.run_writer import RunWriter
from tests.support.runs import claim, new_run

SPEC = Spec("train:main", metric="loss", keep_checkpoints=10)
HOSTILE = "[/bold] [red]x :smile: \x1b[2J"


@pytest.fixture
def xtrain(capsys):
    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err * bool(code)

    return call


@pytest.fixture
def run(tmp_path):
    """Attempt 1 failed after steps 1 and 2. Attempt 2 is live at step 4. Step 2 is the best."""
    run = new_run(tmp_path / "runs/dag/manual/train")
    claim(run, SPEC)
    commit(run, 1, loss=0.9), commit(run, 2, loss=0.1)
    record_outcome(run, 1, Outcome("user_error", f"ValueError: {HOSTILE}", "Traceback", rank=1))
    claim(run, SPEC, try_number=2)
    commit(run, 3, loss=0.5), commit(run, 4, loss=0.4)
    return run


def commit(run, step, trial="", **metrics):
    attempt = len(run.journal.read().attempts)
    path, writer = f"attempts/{attempt}/checkpoints/{trial}{step}", RunWriter(run, attempt)
    source = Path(run.uri).parent / ".source"
    source.write_text(f"{trial}step {step}")
    files = upload(run.store, path, {"deep/model.txt": (lambda: source.open("rb"), source.stat().st_size)})
    writer.delete(writer.write_commit(Checkpoint(path, files, metrics, step, step, trial=trial)))


def folders(run):
    return sorted(path.name for path in Path(run.uri).glob("attempts/*/checkpoints/*"))


def test_show_lists_each_attempt_with_its_cause(xtrain, run):
    write_heartbeat(run.store, 2, 1.0, 0)
    about = xtrain("show", Path(run.uri).parent, "--json")
    assert (about["run_uri"], about["status"], about["step"]) == (run.uri, "running", 4)
    assert [(attempt["cause"], attempt["rank"]) for attempt in about["attempts"]] == [("user_error", 1), (None, None)]
    assert [checkpoint["step"] for checkpoint in about["checkpoints"] if checkpoint["best"]] == [2]


def test_show_adds_up_the_attempts_time_and_counts_a_failed_ones_unsaved_training_as_redone(xtrain, run):
    assert xtrain("show", run.uri, "--json")["time_spent"] is None
    for attempt in (1, 2):
        write_heartbeat(run.store, attempt, 100, 0, time_spent={"starting": 20, "training": 80, "unsaved": 30})

    attempts = xtrain("show", run.uri, "--json")["attempts"]
    assert [shown["time_spent"]["useful_share"] for shown in attempts] == [0.5, 0.8]
    assert "65% useful: starting 40.0 s, training 130.0 s, redone 30.0 s" in xtrain("show", run.uri)


def test_users_text_is_neither_markup_nor_a_terminal_command(xtrain, run):
    shown = xtrain("show", run.uri)
    assert r"[/bold] [red]x :smile: \x1b[2J" in shown
    assert f"{run.uri}/attempts/2/checkpoints/4" in shown


def test_a_job_whose_heartbeat_stopped_is_not_called_running(xtrain, run):
    run.store.write("attempts/2/heartbeat.json", b'{"time": 1}')
    assert xtrain("show", run.uri, "--json")["status"] == "silent"


@pytest.mark.parametrize("command", ["show", "logs", "verify", "download", "stop", "prune"])
def test_a_missing_run_is_bad_input(xtrain, tmp_path, command):
    assert "There is no run at" in xtrain(command, tmp_path / "typo", code=2)


def test_list_finds_runs_at_every_depth_and_goes_past_a_broken_one(xtrain, run, tmp_path):
    mapped, plain, broken = (new_run(tmp_path / "runs" / path) for path in ("dag/gen-1/map/0", "mine", "broken"))
    claim(mapped), claim(plain)
    (tmp_path / "runs/notes.txt").write_text("not a run")
    assert {summary["run_uri"] for summary in xtrain("list", tmp_path / "runs", "--json")} == {
        run.uri,
        mapped.uri,
        plain.uri,
    }
    broken.store.write("journal/000001.json", b'{"format": 999}')
    listed = xtrain("list", tmp_path / "runs", code=1)
    assert "unreadable" in listed
    assert run.uri in listed


def test_logs_come_attempt_by_attempt_whatever_their_bytes(xtrain, run):
    Chunks(run.store, 1, "log").append(b"first \xff\n")
    Chunks(run.store, 2, "log").append(b"second\n")
    assert xtrain("logs", run.uri) == "first \ufffd\nsecond\n"
    assert xtrain("logs", run.uri, "--attempt=2", "--json") == {"attempt": 2, "line": "second"}
    assert "no attempt 3" in xtrain("logs", run.uri, "--attempt=3", code=2)


def test_following_logs_ends_with_the_last_lines_of_the_attempt(xtrain, run, monkeypatch):
    sleep = logs.time.sleep

    def the_job_ends_meanwhile(seconds):
        if seconds and threading.current_thread() is threading.main_thread():
            Chunks(run.store, 2, "log").append(b"last words\n")
            record_outcome(run, 2, Outcome("crashed", "it died"))
        sleep(0)

    monkeypatch.setattr(logs.time, "sleep", the_job_ends_meanwhile)
    assert xtrain("logs", run.uri, "--follow") == "last words\n"


def test_verify_names_altered_and_missing_files_and_changes_nothing(xtrain, run):
    assert xtrain("verify", run.uri, "--json")["sound"]
    length = run.journal.read().length
    run.store.write("attempts/2/checkpoints/4/deep/model.txt", b"step X")
    run.store.delete("attempts/1/checkpoints/1")
    report = xtrain("verify", run.uri, "--json", code=1)
    assert [checkpoint["sound"] for checkpoint in report["checkpoints"]] == [False, True, True, False]
    assert "was altered" in xtrain("verify", run.uri, code=1)
    assert run.journal.read().length == length


def test_verify_notices_a_lost_entry_that_the_snapshot_hides(xtrain, run):
    for _ in range(20):
        run.journal.append(lambda _: Pin("attempts/2/checkpoints/4"))
    Path(run.uri, "journal/000002.json").unlink()
    assert "journal" in xtrain("verify", run.uri, "--json", code=1)["problems"][0]


@pytest.mark.parametrize(("flags", "step"), [([], 4), (["--best"], 2), (["--step=3"], 3)])
def test_download_takes_the_chosen_checkpoint(xtrain, run, tmp_path, flags, step):
    assert xtrain("download", run.uri, tmp_path / "model", *flags) == f"{tmp_path / 'model'}\n"
    assert (tmp_path / "model/deep/model.txt").read_text() == f"step {step}"


def test_download_leaves_nothing_of_a_damaged_checkpoint_and_overwrites_nothing(xtrain, run, tmp_path):
    run.store.write("attempts/2/checkpoints/4/deep/model.txt", b"step X")
    target = tmp_path / "model"
    target.mkdir()
    assert "was altered" in xtrain("download", run.uri_of("attempts/2/checkpoints/4"), target, code=1)
    assert list(target.iterdir()) == []
    assert "not an empty folder" in xtrain("download", run.uri, tmp_path, code=2)
    assert "1, 2, 3, 4" in xtrain("download", run.uri, target, "--step=9", code=2)


def test_download_takes_the_uri_of_a_results_artifacts(xtrain, run, tmp_path):
    run.store.write("attempts/2/artifacts/model.txt", b"weights")
    xtrain("download", run.uri_of("attempts/2/artifacts"), tmp_path / "model")
    assert (tmp_path / "model/model.txt").read_text() == "weights"


def test_in_a_sweep_download_takes_the_best_trial_and_prune_leaves_tunes_state(xtrain, tmp_path):
    run = new_run(tmp_path / "sweep")
    claim(run, Spec("train:main", metric="loss", keep_checkpoints=5, sweep=Sweep()))
    for step in (1, 2):
        commit(run, step, "a", loss=1 / step), commit(run, step, "b", loss=9 / step), commit(run, step, SWEEP_STATE)
    record_outcome(run, 1, Outcome("crashed", "it died"))
    assert xtrain("download", run.uri, tmp_path / "best", "--json")["checkpoint"].endswith("/a2")
    assert xtrain("download", run.uri, tmp_path / "other", "--trial=b", "--json")["checkpoint"].endswith("/b2")
    xtrain("prune", run.uri, "--keep=1", "--yes")
    assert folders(run) == ["a2", "b2", f"{SWEEP_STATE}1", f"{SWEEP_STATE}2"]


def test_prune_is_a_dry_run_unless_told_otherwise(xtrain, run):
    length = run.journal.read().length
    assert "add --yes" in xtrain("prune", run.uri, "--keep=1")
    assert (folders(run), run.journal.read().length) == (["1", "2", "3", "4"], length)


def test_prune_spares_what_a_live_attempt_needs(xtrain, run):
    run.store.write("attempts/1/checkpoints/cut/file", b"never committed")
    run.store.write("attempts/2/checkpoints/uploading/file", b"in flight")
    report = xtrain("prune", run.uri, "--keep=1", "--yes", "--json")
    assert [(checkpoint["reason"], checkpoint["bytes"]) for checkpoint in report["checkpoints"]] == [
        ("surplus", 6),
        ("left over", 15),
    ]
    assert folders(run) == ["2", "3", "4", "uploading"]
    commit(run, 5, loss=0.3)
    assert [checkpoint.step for checkpoint in run.journal.read().kept()] == [2, 3, 4, 5]


def test_prune_releases_pins_unless_told_to_keep_them(xtrain, run):
    run.journal.append(lambda _: Pin("attempts/1/checkpoints/1"))
    record_outcome(run, 2, Outcome("stopped", "by hand"))
    xtrain("prune", run.uri, "--keep=1", "--keep-pinned", "--yes")
    assert folders(run) == ["1", "2", "4"]
    xtrain("prune", run.uri, "--keep=1", "--yes")
    assert (folders(run), run.journal.read().pins) == (["2", "4"], [])


def test_prune_plans_again_when_someone_appends_before_it(xtrain, run, monkeypatch):
    make_plan, calls = prune.make_plan, []

    def racing(*arguments):
        plan = make_plan(*arguments)
        calls.append(plan)
        if len(calls) == 2:  # the entry is drafted, and not yet in
            run.journal.append(lambda _: Pin("attempts/1/checkpoints/1"))
        return plan

    monkeypatch.setattr(prune, "make_plan", racing)
    xtrain("prune", run.uri, "--keep=1", "--keep-pinned", "--yes")
    assert list(calls[1].reasons) == ["attempts/1/checkpoints/1"]
    assert folders(run) == ["1", "2", "3", "4"]
