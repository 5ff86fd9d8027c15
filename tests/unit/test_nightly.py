"""One task over several DAG runs, with a fake Jobs API: "previous", keep_runs, protection and lineage."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_xtrain import XTrainOperator, cli, download_checkpoint, list_runs, protect_checkpoint
from airflow_provider_xtrain.checkpoint.retention import training_result
from airflow_provider_xtrain.lifecycle import deletion
from airflow_provider_xtrain.operators.execution import Execution
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.result import cost_of, record_outcome
from airflow_provider_xtrain.run.errors import InputError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Commit, Finished, Pin
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from tests.support.runs import claim, claim_entry, store_entry
from tests.unit.test_operator import Instance, defer


class Nights:
    def __init__(self, ray, storage):
        self.ray, self.storage, self.tries, self.log = ray, storage, {}, []

    def folder(self, night):
        return self.storage / "dag" / night / "train"

    def run(self, night):
        return Run.newest(str(self.folder(night)), Access())

    def left(self):
        return sorted(path.name for path in (self.storage / "dag").iterdir())

    def operator(self, night, map_index=-1, **arguments):
        """Each further call for a night is a clear."""
        self.tries[night] = number = self.tries.get(night, 0) + 1
        self.task = XTrainOperator(task_id="train", entrypoint="a:b", storage=self.storage, **arguments)
        return self.task, Instance(run_id=night, try_number=number, max_tries=number - 1, map_index=map_index)

    def start(self, night, **arguments):
        self.ray.on_submit = lambda job: None
        defer(*self.operator(night, **arguments))
        return self.run(night)

    def train(self, night, losses=(1,), fails=False, dag_run=None, **arguments):
        task, ti = self.operator(night, deferrable=False, metric="loss", **arguments)
        return self.execute(task, {"ti": ti, "dag_run": dag_run}, losses, fails)

    def execute(self, task, context, losses=(1,), fails=False):
        def job(record):
            run = Run(record["metadata"]["xtrain_run_uri"], Access())
            state = run.journal.read()
            attempt, first = len(state.attempts), len(state.kept()) + 1
            write_heartbeat(run.store, attempt, 0, 0, time_spent={"gpu_seconds": 1800})
            for step, loss in enumerate(losses, first):
                path = f"attempts/{attempt}/checkpoints/{step}"
                run.store.write(f"{path}/model", b"x")
                source = state.spec.resume_from_checkpoint or ""
                saved = Checkpoint(path, {"model": {"size": 1}}, {"loss": loss}, step, step, source=source)
                run.journal.append_as(attempt, lambda _, saved=saved: Commit(saved, []))
            if fails:
                record_outcome(run, attempt, Outcome("user_error", "no"))
            else:
                run.journal.append_as(attempt, lambda now: Finished(training_result(now, None)))
            time.sleep(0.002)  # entries have their time in milliseconds

        self.ray.on_submit = job
        if not fails:
            return task.execute(context)
        with pytest.raises(XTrainError):
            task.execute(context)
        return None

    def source(self, night):
        return self.run(night).journal.state.spec.resume_from_checkpoint


@pytest.fixture
def nights(ray, tmp_path, monkeypatch):
    nights = Nights(ray, tmp_path / "runs")
    monkeypatch.setattr(Execution, "_log_line", lambda _, line: nights.log.append(line))
    return nights


def xtrain(capsys, *arguments):
    capsys.readouterr()
    assert cli.main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


PREVIOUS = {"resume_from_checkpoint": "previous"}


def test_previous_is_the_best_of_the_last_finished_run_that_did_not_diverge(nights):
    nights.train("z", [1], **PREVIOUS)
    second = nights.train("a", [3, 2, 4], **PREVIOUS)
    nights.train("failed", [0], fails=True, **PREVIOUS)
    nights.train("diverged", ["NaN"], **PREVIOUS)
    nights.train("mapped", [0], map_index=0, **PREVIOUS)
    nights.train("last", **PREVIOUS)

    assert nights.source("z") is None
    assert nights.source("last") == second["best_checkpoint"]
    assert (second["best_step"], second["best_metrics"], second["ended_early"]) == (2, {"loss": 2}, False)


@pytest.mark.parametrize("has_earlier", [True, False])
def test_a_retry_keeps_the_choice_of_previous(nights, has_earlier):
    first = nights.train("first")["best_checkpoint"] if has_earlier else None
    nights.train("second", [], fails=True, **PREVIOUS)
    nights.train("third")
    nights.train("second", fails=True, **PREVIOUS)
    result = nights.train("second", **PREVIOUS)

    assert nights.source("second") == first
    assert (result["attempt_count"], result["gpu_hours"]) == (3, 1.5)
    assert result["seconds"] == pytest.approx(
        sum(attempt.ended - attempt.started for attempt in nights.run("second").journal.state.attempts), abs=0.1
    )


def test_keep_runs_counts_only_finished_runs_and_deletes_old_generations_too(nights):
    nights.train("1", keep_runs=2)
    nights.train("1", keep_runs=2)
    nights.train("2", losses=(), fails=True, keep_runs=2)
    nights.train("3", keep_runs=2)
    nights.train("4", fails=True, keep_runs=2)
    nights.train("5", fails=True, keep_runs=2)
    assert nights.left() == ["1", "2", "3", "4", "5"]

    nights.train("6", keep_runs=2)
    assert nights.left() == ["3", "4", "5", "6"]
    assert [Path(summary["run_uri"]).parts[-3] for summary in list_runs(str(nights.storage))] == ["6", "5", "4", "3"]


def test_keep_runs_leaves_what_is_live_pinned_protected_or_about_to_be_retried(nights):
    nights.start("live")
    record_outcome(nights.start("between-tries"), 1, Outcome("lost", "gone"))
    nights.train("pinned")
    nights.run("pinned").journal.append(lambda state: Pin(state.kept()[0].path))
    promoted = nights.train("protected")
    protect_checkpoint(promoted)
    nights.train("plain")
    nights.train("newest", keep_runs=1)
    assert nights.left() == ["between-tries", "live", "newest", "pinned", "protected"]
    assert [summary["protected"] for summary in list_runs(str(nights.folder("protected")))] == [
        [promoted["checkpoint"]]
    ]

    protect_checkpoint(promoted, undo=True)
    nights.train("next", keep_runs=1)
    assert nights.left() == ["between-tries", "live", "next", "pinned"]
    with pytest.raises(InputError, match="cannot be protected"):
        protect_checkpoint(promoted)


def test_a_warm_start_protects_its_source_until_it_has_a_checkpoint(nights):
    source = nights.train("source")
    record_outcome(nights.start("warm", resume_from_checkpoint=source), 1, Outcome("lost", "gone"))
    nights.train("later", keep_runs=1)
    assert "source" in nights.left()

    nights.train("warm", resume_from_checkpoint=source, keep_runs=1)
    assert nights.left() == ["warm"]


def test_a_warm_start_that_cannot_protect_its_source_warns(nights, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model").touch()
    nights.train("warm", resume_from_checkpoint=str(tmp_path / "weights"))

    assert "WARNING: keep resume_from_checkpoint until this run has a checkpoint" in "\n".join(nights.log)


def test_a_resume_from_checkpoint_that_is_overridden_is_named_and_not_recorded(nights):
    nights.train("night", [3, 2, 1], fails=True)
    run = nights.run("night")
    early = run.journal.state.kept()[0]
    nights.train("night", resume_from_checkpoint=run.uri_of(early.path), on_change="resume")

    assert f"xtrain rewind {run.uri} --step 1" in "\n".join(nights.log)
    assert nights.source("night") is None
    assert run.journal.read().pins == [early.path]


def test_a_clear_goes_on_with_a_finished_run_only_if_on_finished_says_so(nights):
    first = nights.train("night", config={"epochs": 1})
    with pytest.raises(AirflowFailException, match="may_change"):
        nights.train("night", config={"epochs": 2}, on_finished="resume")
    assert nights.run("night").journal.state.result

    second = nights.train("night", config={"epochs": 2}, on_finished="resume", may_change=["epochs"])
    assert (second["run_uri"], second["attempt_count"]) == (first["run_uri"], 2)
    task, ti = nights.operator("night", config={"epochs": 2}, on_finished="resume")
    ti.max_tries -= 1  # an automatic retry
    assert task.execute({"ti": ti}) == second
    assert nights.train("night", config={"epochs": 3}, may_change=["epochs"])["run_uri"].endswith("gen-2")


def test_prune_by_age_leaves_each_tasks_newest_finished_run(nights, capsys):
    for night in ("1", "2"):
        nights.train(night)
        nights.train(f"mapped-{night}", map_index=3)
    nights.train("failed", fails=True)
    nights.start("live")
    everything = nights.left()

    assert xtrain(capsys, "prune", nights.storage, "--older-than", "30d", "--yes")["runs"] == []
    assert xtrain(capsys, "prune", nights.storage / "dag/1", "--older-than", "0s", "--yes")["runs"] == []
    plan = xtrain(capsys, "prune", nights.storage, "--older-than", "0s")
    assert nights.left() == everything
    assert plan["left"] == [{"uri": str(nights.folder("live")), "reason": "it is live"}]
    assert xtrain(capsys, "prune", nights.storage, "--older-than", "0s", "--yes")["runs"] == plan["runs"]
    assert nights.left() == ["2", "live", "mapped-2"]


@pytest.mark.parametrize("age", ["30", "3m", "-1d", "a month", ""])
def test_an_unclear_age_is_refused(tmp_path, capsys, age):
    assert cli.main(["prune", str(tmp_path), f"--older-than={age}", "--yes"]) == 2
    assert "as in 30d" in capsys.readouterr().err


def test_prune_removes_a_pin_and_what_a_rewind_abandoned_but_no_protection(nights, capsys, tmp_path):
    nights.train("night", [5, 4, 3, 2, 1], fails=True)
    run = nights.run("night")
    uris = [run.uri_of(checkpoint.path) for checkpoint in run.journal.state.kept()]
    run.journal.append(lambda state: Pin(state.kept()[0].path))
    assert xtrain(capsys, "protect", run.uri, "--step", 4) == {"checkpoint": uris[3], "protected": True}
    assert xtrain(capsys, "rewind", run.uri, "--step", 3)["abandoned"] == uris[3:]
    assert download_checkpoint(uris[4], tmp_path / "abandoned")

    pruned = xtrain(capsys, "prune", run.uri, "--keep", 1, "--yes")["checkpoints"]
    assert [(checkpoint["uri"], checkpoint["reason"]) for checkpoint in pruned] == [
        (uris[0], "pinned"),
        (uris[1], "surplus"),
        (uris[4], "abandoned"),
    ]
    assert download_checkpoint(uris[3], tmp_path / "protected")
    xtrain(capsys, "protect", uris[3], "--undo")
    assert [checkpoint["uri"] for checkpoint in xtrain(capsys, "prune", run.uri)["checkpoints"]] == [uris[3]]


def test_rewind_refuses_a_live_run_and_a_step_that_is_not_kept(nights, capsys):
    nights.train("night", [2, 1], fails=True)
    assert cli.main(["rewind", str(nights.folder("night")), "--step=7"]) == 2
    assert "These steps are: 1, 2." in capsys.readouterr().err

    assert cli.main(["rewind", nights.start("night").uri, "--step=1"]) == 2
    assert "still training" in capsys.readouterr().err


def test_a_failed_run_can_be_finished_at_its_last_checkpoint(nights, ray, capsys):
    nights.train("empty", [], fails=True)
    assert cli.main(["stop", str(nights.folder("empty")), "--finish"]) == 2
    nights.train("night", [1, 2], fails=True)
    result = xtrain(capsys, "stop", nights.folder("night"), "--finish")

    assert (result["ended_early"], result["best_step"], result["metrics"]) == (True, 1, {"loss": 2})
    assert xtrain(capsys, "show", nights.folder("night"))["status"] == "finished"
    assert nights.train("night") == result
    assert len(ray.jobs) == 2


def test_openlineage_gets_the_data_the_source_and_the_model(nights):
    first = nights.train("first")
    second = nights.train("second", datasets={"train": "gs://ml/data/*.parquet", "own": "data:load"}, **PREVIOUS)

    def names(datasets):
        return [(dataset.namespace, dataset.name) for dataset in datasets]

    data, complete = ("gs://ml", "data/*.parquet"), nights.task.get_openlineage_facets_on_complete(None)
    assert names(nights.task.get_openlineage_facets_on_start().inputs) == [data]
    assert names(complete.inputs) == [data, ("file", first["best_checkpoint"])]
    assert names(complete.outputs) == [("file", second["best_checkpoint"])]


def prune(prefix):
    assert cli.main(["prune", str(prefix), "--older-than=0s", "--yes"]) == 0


def test_nights_that_save_nothing_do_not_push_out_the_last_model(nights):
    model = nights.train("1")["best_checkpoint"]
    for night in "23":
        nights.train(night, losses=(), keep_runs=2)
    prune(nights.storage)
    nights.start("4", resume_from_checkpoint="previous")

    assert (nights.left(), nights.source("4")) == (["1", "4"], model)


def test_a_task_that_never_saves_still_has_its_old_runs_deleted(nights):
    for night in "123":
        nights.train(night, losses=(), keep_runs=2)
    assert nights.left() == ["2", "3"]


def test_a_continuation_that_fails_leaves_the_run_its_model(nights):
    nights.train("1")
    model = nights.train("2")["best_checkpoint"]
    nights.train("2", losses=(), fails=True, on_finished="resume")
    prune(nights.storage)
    nights.start("3", resume_from_checkpoint="previous")

    assert (nights.left(), nights.source("3")) == (["2", "3"], model)


def test_a_link_to_the_newest_run_does_not_count_as_another(nights):
    for night in "12":
        nights.train(night)
    (nights.storage / "dag/latest").symlink_to("2")
    nights.train("3", keep_runs=3)
    assert nights.left() == ["1", "2", "3", "latest"]

    (nights.storage / "dag/newest").symlink_to("3")
    prune(nights.storage)
    assert nights.run("3").journal.state.result is not None


def test_tasks_are_told_apart_by_their_claims_and_the_storages_own_folder_stays(tmp_path):
    def finished(folder, task_path):
        run = Run(str(tmp_path / folder / "gen-1"), Access())
        run.journal.append(lambda _: claim_entry(Spec("a:b"), task_path=task_path, attempt=1))
        run.journal.append_as(1, lambda _: Finished({}))
        time.sleep(0.002)
        return run

    runs = [finished(f"{dag}/{night}/2024", "2024") for dag, night in ("a1", "a2", "b2")]
    failed = Run(str(tmp_path / "team/runs/one/gen-1"), Access())
    claim(failed)
    record_outcome(failed, 1, Outcome("user_error", "no"))
    prune(tmp_path)

    assert [Path(run.uri).exists() for run in runs] == [False, True, True]
    assert list((tmp_path / "team/runs").iterdir()) == []


def test_the_time_for_which_a_dead_job_went_unnoticed_is_not_counted(tmp_path):
    run = Run(str(tmp_path / "gen-1"), Access())
    claim(run)
    write_heartbeat(run.store, 1, 0, 0)
    store_entry(run, kind="outcome", attempt=1, cause="lost", message="", time=time.time() + 86_400)
    assert cost_of(run)["seconds"] < 60


def january(day, **more):
    date = datetime(2026, 1, day, tzinfo=UTC)
    return SimpleNamespace(**{"logical_date": date, "run_after": date, **more})


def forget_in_claims(storage, *keys):
    """Make the stored claims like those of a release that lacked these keys."""
    for path in storage.rglob("journal/*.json"):
        entry = json.loads(path.read_text())
        path.write_text(json.dumps({key: value for key, value in entry.items() if key not in keys}))


def test_a_backfill_starts_from_the_latest_earlier_date_and_does_not_set_the_next_night_back(nights):
    models = {}
    for day in (8, 20, 5, 10, 21):
        dag_run = january(day, run_after=datetime.now(UTC))
        models[day] = nights.train(str(day), dag_run=dag_run, **PREVIOUS)["best_checkpoint"]

    assert [nights.source(day) for day in ("20", "5", "10", "21")] == [models[8], None, models[8], models[20]]


def test_a_dag_run_without_a_logical_date_goes_by_when_it_was_triggered(nights):
    first = nights.train("first", dag_run=january(1))
    manual = nights.train("manual", dag_run=january(2, logical_date=None), **PREVIOUS)
    nights.train("third", dag_run=january(3), **PREVIOUS)

    assert [nights.source("manual"), nights.source("third")] == [first["best_checkpoint"], manual["best_checkpoint"]]


def test_runs_stored_without_a_date_are_found_and_scheduled_ones_keep_their_order(nights):
    manual = nights.train("manual", dag_run=january(25))
    eighth = nights.train("scheduled__2026-01-08", dag_run=january(8))
    nights.train("scheduled__2026-01-20", dag_run=january(20))
    forget_in_claims(nights.storage, "run_date")
    for day in (10, 5):
        nights.train(str(day), dag_run=january(day), **PREVIOUS)

    assert [nights.source("10"), nights.source("5")] == [eighth["best_checkpoint"], manual["best_checkpoint"]]


def test_a_backfill_does_not_push_out_the_latest_dates(nights):
    for day in (20, 10, 11, 12):
        nights.train(str(day), dag_run=january(day), keep_runs=1)
    assert nights.left() == ["12", "20"]

    prune(nights.storage)
    assert nights.left() == ["12", "20"]


def test_keep_runs_leaves_an_old_failed_run_that_a_clear_would_resume(nights, monkeypatch):
    monkeypatch.setattr(deletion, "RETRY_WITHIN", 0)
    nights.train("failed", [3, 2], fails=True)
    nights.train("empty", [], fails=True)
    nights.train("finished", keep_runs=1)
    assert nights.left() == ["failed", "finished"]

    assert nights.train("failed")["best_step"] == 3


def test_keep_runs_leaves_a_run_whose_downstream_tasks_may_yet_read_it(nights, monkeypatch):
    active = {"1", "3"}
    monkeypatch.setattr(
        "airflow.sdk.execution_time.task_runner.RuntimeTaskInstance.get_dr_count",
        lambda dag_id, run_ids, states: len(active & set(run_ids)),
    )
    for night in "123":
        nights.train(night, dag_run=SimpleNamespace(run_id=night), keep_runs=1)

    assert nights.left() == ["1", "3"]


def test_previous_does_not_pass_over_a_newer_run_that_cannot_be_read(nights):
    def damage(night):
        (nights.folder(night) / "gen-1/journal/000002.json").unlink()

    nights.train("1")
    second = nights.train("2")
    damage("1")
    nights.train("3", **PREVIOUS)
    assert nights.source("3") == second["best_checkpoint"]

    damage("3")
    with pytest.raises(AirflowFailException, match=r"The previous run, .*/3/train/gen-1, cannot be read"):
        nights.train("4", **PREVIOUS)


def test_a_dry_run_lists_a_checkpoint_that_only_a_past_warm_start_protects(nights, capsys):
    nights.train("source", [3, 2, 1])
    source = nights.run("source")
    first = source.uri_of(source.journal.state.kept()[0].path)
    nights.train("warm", resume_from_checkpoint=first)

    listed = xtrain(capsys, "prune", source.uri, "--keep", 1)["checkpoints"]
    assert listed == xtrain(capsys, "prune", source.uri, "--keep", 1, "--yes")["checkpoints"]
    assert first in [checkpoint["uri"] for checkpoint in listed]


def test_a_dry_run_lists_a_run_that_only_another_old_run_protects(nights, capsys):
    source = nights.train("source")
    record_outcome(nights.start("warm", resume_from_checkpoint=source), 1, Outcome("lost", "gone"))
    nights.train("newest")

    listed = xtrain(capsys, "prune", nights.storage, "--older-than", "0s")["runs"]
    assert listed == xtrain(capsys, "prune", nights.storage, "--older-than", "0s", "--yes")["runs"]
    assert nights.left() == ["newest"]
