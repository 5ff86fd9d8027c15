"""The coordinator and the worker sessions of an attempt, and what a downstream task gets from them."""

import errno
import math
import random
import shutil
import threading
from pathlib import Path

import pytest

from airflow_provider_xtrain import download_checkpoint, read_metrics
from airflow_provider_xtrain.checkpoint.retention import to_drop
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, InputError
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Pin
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.coordinator.stopping import Stopping
from tests.support.runs import Job, claim, new_run, report
from tests.support.waiting import wait_for

RANKED = Spec("train:main", metric="loss")


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "task")


def saving(*steps, losses=None):
    def train(session):
        session.start_folder()
        for step in steps:
            report(session, {"step": step, "loss": (losses or {}).get(step, 1.0)}, model=f"weights {step}")

    return train


def contents(folder):
    return folder and {path.name: path.read_text() for path in Path(folder).iterdir()}


def start_of(session):
    return contents(session.start_folder())


def kept(run):
    return [checkpoint.step for checkpoint in run.journal.read().kept()]


def newest(run):
    return run.uri_of(run.journal.read().kept()[-1].path)


def on_disk(run):
    return {str(path.relative_to(run.uri)) for path in Path(run.uri).glob("attempts/*/checkpoints/*")}


def before_each_upload(monkeypatch, action):
    upload = FolderStore.upload

    def tapped(store, key, source, size):
        if "/checkpoints/" in key:
            action(key)
        return upload(store, key, source, size)

    monkeypatch.setattr(FolderStore, "upload", tapped)


@pytest.mark.parametrize("background", [True, False])
def test_every_rank_resumes_with_the_shards_of_all(run, background):
    def train(session):
        rank = session.rank_info.rank
        report(session, {"rank": rank}, model="same", **{f"shard{rank}": rank})

    assert Job(run, Spec("a:b", background_upload=background)).train(train, ranks=3) == [None] * 3
    assert run.journal.read().kept()[0].metrics == {"rank": 0}
    assert Job(run).train(start_of, ranks=2) == [{"model": "same", "shard0": "0", "shard1": "1", "shard2": "2"}] * 2


def test_rank_zero_need_not_be_the_one_that_saves(run):
    Job(run).train(
        lambda session: report(session, {}, model="1") if session.rank_info.rank else session.report({}), ranks=2
    )
    assert contents(newest(run)) == {"model": "1"}


@pytest.mark.parametrize("background_upload", [True, False])
def test_ranks_that_save_different_files_of_one_name_each_get_their_own_back(run, background_upload):
    def save(session):
        own = f"{'0' * 5000}{session.rank_info.rank % 2}{'0' * 50_000}"
        report(session, {}, shard=own, model="the same")

    def load(session):
        files = {file.name: file.read_text().strip("0") for file in session.start_folder().iterdir()}
        assert files.pop("model") == "the same"
        return files

    Job(run, Spec("a:b", background_upload=background_upload)).train(save, ranks=3)

    assert run.journal.read().kept()[-1].files.keys() == {"model", "shard", ".xtrain-ranks/1/shard"}
    assert Job(run).train(load, ranks=4) == [{"shard": ""}, {"shard": "1"}, {"shard": ""}, {"shard": ""}]


def test_the_folder_may_be_overwritten_as_soon_as_report_returns(run, tmp_path, monkeypatch):
    overwritten = threading.Event()
    before_each_upload(monkeypatch, lambda _: overwritten.wait(10))

    def train(session):
        folder = tmp_path / "save"
        folder.mkdir()
        (folder / "model").write_text("reported")
        session.report({}, folder)
        (folder / "model").write_text("later")
        committed = kept(run)
        overwritten.set()
        return committed

    assert Job(run).train(train) == [[]]
    assert contents(newest(run)) == {"model": "reported"}


def test_a_folder_that_is_given_away_is_uploaded_without_a_copy_and_deleted(run, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "model").write_text("weights")
    monkeypatch.delattr(shutil, "copyfile")
    Job(run).train(lambda session: session.report({}, folder, then_delete=True))
    assert (contents(newest(run)), folder.exists()) == ({"model": "weights"}, False)


def test_what_was_reported_is_committed_before_an_exception_is_acted_on(run, monkeypatch):
    job = Job(run)
    before_each_upload(
        monkeypatch, lambda _: wait_for(lambda: job._coordinator._parts["Rendezvous"].groups[""].failure, every=0.005)
    )

    def train(session):
        saving(1)(session)
        raise ValueError("boom")

    assert [outcome.message for outcome in job.train(train, ranks=2)] == ["ValueError: boom"] * 2
    assert kept(run) == [1]


def test_only_one_checkpoint_is_in_flight(run):
    def train(session):
        behind = []
        for step in range(1, 8):
            saving(step)(session)
            behind.append(step - max(kept(run), default=0))
        return max(behind)

    assert Job(run).train(train)[0] <= 1


def test_a_full_disk_on_one_rank_commits_nothing_and_earlier_checkpoints_stay_valid(run, monkeypatch):
    def train(session):
        for step in (1, 2):
            report(session, {"step": step}, **{f"shard{session.rank_info.rank}": step})

    def full(key):
        if "/000002-" in key and key.endswith("shard1"):
            raise OSError(errno.ENOSPC, "No space left on device")

    before_each_upload(monkeypatch, full)
    for outcome in Job(run).train(train, ranks=2):
        assert (outcome.cause, "No space left" in outcome.message) == ("storage", True)
    assert len(on_disk(run)) == 2
    assert Job(run).train(start_of) == [{"shard0": "1", "shard1": "1"}]
    assert on_disk(run) == {run.journal.read().kept()[0].path}


def test_a_coordinator_that_starts_late_leaves_alone_what_its_job_has_uploaded(run):
    claim(run)
    for number in (1, 2):
        run.store.write(f"attempts/{number}/checkpoints/uncommitted/state.zip", b"state")
    Job(run).call(Commits.close, False)
    assert on_disk(run) == {"attempts/2/checkpoints/uncommitted"}


def test_a_stop_waits_for_the_checkpoint_in_flight(run, monkeypatch):
    job, stopping = Job(run), threading.Event()
    before_each_upload(monkeypatch, lambda _: stopping.wait(10))

    def train(session):
        report(session, {"step": 1}, model="weights")
        before = kept(run)
        threading.Timer(0.1, stopping.set).start()
        job.call(Stopping.save_before_stop, 25)
        return before, kept(run)

    assert job.train(train) == [([], [1])]


HARMS = {
    "cut": lambda folder: Path(folder, "model").write_text("wei"),
    "altered": lambda folder: Path(folder, "model").write_text("weights X"),
    "deleted": shutil.rmtree,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, harm):
    Job(run).train(saving(1, 2))
    HARMS[harm](newest(run))
    job = Job(run)
    assert job.train(start_of, ranks=2) == [{"model": "weights 1"}] * 2
    assert "damaged" in job.log()
    assert kept(run) == [1]


def test_with_no_valid_checkpoint_every_attempt_fails_until_the_files_are_back(run):
    Job(run).train(saving(1))
    HARMS["cut"](newest(run))
    for _ in range(2):
        [outcome] = Job(run).train(start_of)
        assert (outcome.permanent, "No valid checkpoint" in outcome.message) == (True, True)
    Path(newest(run), "model").write_text("weights 1")
    assert Job(run).train(start_of) == [{"model": "weights 1"}]


def test_the_best_the_last_two_and_pinned_checkpoints_stay(run):
    Job(run, RANKED).train(saving(1))
    first = run.journal.read().kept()[0]
    run.journal.append(lambda _: Pin(first.path))
    Job(run, RANKED).train(saving(2, 3, 4, 5, 6, losses={2: -math.inf, 3: 0.1, 4: math.nan}))
    assert kept(run) == [1, 3, 5, 6]
    assert on_disk(run) == {checkpoint.path for checkpoint in run.journal.read().kept()}


@pytest.mark.parametrize("seed", range(5))
def test_retention_never_drops_the_best_or_the_latest(seed):
    chance = random.Random(seed)
    for keep in (None, 1, 2, 5):
        spec = Spec("a:b", metric="m", metric_mode=chance.choice(["min", "max"]), keep_checkpoints=keep)
        some, scores = [], {}
        for step in range(30):
            value = chance.choice(["NaN", None, chance.random(), chance.random()])
            scores |= {step: value} if isinstance(value, float) else {}
            some.append(Checkpoint(str(step), {}, {"m": value}, step, step))
            dropped = to_drop(some, spec)
            some = [checkpoint for checkpoint in some if checkpoint.path not in dropped]
            best = {"min": min, "max": max}[spec.metric_mode](scores, key=scores.get, default=step)
            assert {step, best} <= {checkpoint.step for checkpoint in some}
            assert min(step + 1, keep or 2) <= len(some) <= max(keep or 3, 2) + 2  # two finite ones at most


def test_a_stale_job_commits_nothing_and_deletes_nothing(run):
    stale = Job(run)

    def train(session):
        saving(1, 2)(session)
        session.wait()
        Job(run).train(saving(3))
        saving(10, 11, 12)(session)

    [outcome] = stale.train(train)
    stale.call(Commits.close, True)
    assert (outcome.cause, kept(run)) == ("stopped", [2, 3])
    assert {checkpoint.path for checkpoint in run.journal.read().kept()} <= on_disk(run)


@pytest.fixture
def warm(tmp_path):
    upstream = new_run(tmp_path / "upstream")
    Job(upstream).train(saving(9))
    return Spec("train:main", resume_from_checkpoint=newest(upstream))


def test_a_warm_start_serves_only_until_the_run_has_a_checkpoint(run, warm):
    def train(session):
        saving(1)(session)
        return session.is_warm, start_of(session)

    assert Job(run, warm).train(train) == [(True, {"model": "weights 9"})]
    assert Job(run, warm).train(train) == [(False, {"model": "weights 1"})]


def test_a_warm_start_that_reports_nothing_fails(run, warm):
    assert "without reporting anything" in Job(run, warm).train(start_of)[0].message


def test_a_damaged_warm_start_fails(run, warm):
    HARMS["altered"](warm.resume_from_checkpoint)
    assert Job(run, warm).train(saving(1))[0].permanent


@pytest.mark.parametrize(("train", "warned"), [(saving(2), False), (lambda session: session.report({}), True)])
def test_starting_over_gets_a_loud_warning(run, train, warned):
    Job(run).train(saving(1))
    job = Job(run)
    job.train(train)
    assert ("WARNING: The resume from step 1 started over" in job.log()) is warned


def test_a_misspelt_metric_gets_a_warning_and_fails_at_the_end_with_its_checkpoints(run):
    job = Job(run, Spec("a:b", metric="los"))
    [outcome] = job.train(saving(1, 2, 3))
    assert "Did you mean 'loss'?" in job.log()
    assert (outcome.permanent, "Did you mean 'loss'?" in outcome.message, kept(run)) == (True, True, [2, 3])


@pytest.mark.parametrize(("usual", "rare"), [("train_error", "accuracy"), ("val_mr", "val_mrr")])
def test_a_metric_that_is_computed_every_few_epochs_is_not_taken_for_a_misspelling(run, usual, rare):
    def train(session):
        report(session, {"epoch": 1, usual: 1.0}, model=1)
        report(session, {"epoch": 2, usual: 0.5, rare: 0.9}, model=2)

    assert Job(run, Spec("a:b", metric=rare)).train(train) == [None]


def test_uneven_reports_fail_and_do_not_hang(run):
    outcomes = Job(run).train(lambda session: session.report({}) if session.rank_info.rank else None, ranks=2)
    assert "the same number of times" in outcomes[1].message


def test_the_history_leaves_out_steps_that_were_trained_again(run):
    def first(session):
        saving(1)(session)
        session.report({"step": 2, "loss": 99})

    Job(run).train(first)
    Job(run).train(saving(2, losses={2: math.inf}))
    rows = [{"step": 1, "loss": 1.0}, {"step": 2, "loss": math.inf}]
    assert read_metrics({"run_uri": run.uri}) == read_metrics(str(Path(run.uri).parent)) == rows


def test_reading_metrics_where_no_run_is_says_so(tmp_path):
    with pytest.raises(InputError, match="no run at"):
        read_metrics(str(tmp_path))


def test_a_download_is_verified_and_overwrites_nothing(run, tmp_path):
    Job(run).train(saving(1))
    assert contents(download_checkpoint({"checkpoint": newest(run)}, tmp_path / "a")) == {"model": "weights 1"}
    with pytest.raises(InputError, match="not an empty folder"):
        download_checkpoint(newest(run), tmp_path / "a")
    HARMS["altered"](newest(run))
    with pytest.raises(DamagedCheckpointError):
        download_checkpoint(newest(run), tmp_path / "b")
    assert not (tmp_path / "b").exists()
    (tmp_path / "callers").mkdir()
    with pytest.raises(DamagedCheckpointError):
        download_checkpoint(newest(run), tmp_path / "callers")
    assert list((tmp_path / "callers").iterdir()) == []


def test_only_a_checkpoint_can_be_downloaded(run, tmp_path):
    Job(run).train(saving(1))
    run.store.write("attempts/1/checkpoints/half/model", b"wei")
    wrong = {run.uri_of("attempts/1/checkpoints/half"): "never committed", run.uri: "whole run", "/absent": "no check"}
    for uri, complaint in wrong.items():
        with pytest.raises(InputError, match=complaint):
            download_checkpoint(uri, tmp_path / "target")


def test_what_is_logged_after_a_resume_is_kept_if_only_rank_0_loads_the_checkpoint(tmp_path):
    run = new_run(tmp_path)
    Job(run).train(lambda session: report(session, {"step": 1}, model=1))

    def resume(session):
        if session.rank_info.rank == 0:
            session.start_folder()
        session.log(2, {"step": 2})
        report(session, {"step": 3}, model=3)

    assert Job(run).train(resume, ranks=2) == [None, None]
    assert read_metrics(run.uri) == [{"step": 1}, {"step": 2}, {"step": 3}]
