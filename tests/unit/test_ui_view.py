"""What the Training tab is told about a run."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.cli.summary import in_full
from airflow_provider_xtrain.lifecycle.reopening import rewind, undo_rewind
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.history.rows import read_lines, surviving
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store.folder import FolderStore
from airflow_provider_xtrain.ui.curves import MAX_METRICS, MAX_POINTS
from airflow_provider_xtrain.ui.locate import Identity, Task, decoded
from airflow_provider_xtrain.ui.reader import RunReader
from airflow_provider_xtrain.ui.series import Series
from airflow_provider_xtrain.ui.viewer import Viewer
from tests.browser.stories import Story, night
from tests.support.docs import ROOT
from tests.support.runs import Job, new_run, report

IDENTITY = Identity("models", "manual__2026-01-01T00:00:00+00:00", "train")


@pytest.fixture
def folder(tmp_path):
    return task_uri(str(tmp_path), **vars(IDENTITY))


def task_of(uri, identity=IDENTITY):
    return Task(identity, "running", {"run_uri": uri, "aws_conn_id": None})


def view(run, viewer=None, trials=None, stage=None):
    """As the page gets it."""
    viewer = viewer or Viewer()
    while (answer := viewer.view(task_of(run.uri), trials, stage))["loading"]:
        pass
    return json.loads(json.dumps(answer, allow_nan=False))


def labels(shown):
    return [(mark["label"], mark["x"]) for mark in shown["marks"] if "label" in mark]


def started(folder, **spec):
    story = Story(folder, Spec("train:main", **spec))
    story.claim()
    story.start_workers()
    return story


def told(story, rows):
    for step, metrics in rows:
        story.report(step, metrics)
    story.flush()
    return view(story.run)


def test_steps_that_were_trained_again_are_apart_from_the_curve(folder):
    def first(session):
        report(session, {"step": 1, "loss": 9.0}, state=1)
        session.report({"step": 2, "loss": 8.0})
        session.report({"step": 3, "loss": 7.0})

    run = new_run(folder)
    Job(run).train(first)
    Job(run).train(lambda session: report(session, {"step": 2, "loss": 6.0}, state=2))
    shown = view(run)
    [chart] = shown["charts"]
    assert chart["lines"][0]["y"] == [row.metrics["loss"] for row in surviving(read_lines(run))[""]] == [9, 6]
    assert chart["lost"] == [{"x": [1, 2, 3], "y": [9, 8, 7]}]
    assert labels(shown) == [("Attempt 2: started over", 1)]
    assert [(checkpoint["step"], checkpoint["tags"]) for checkpoint in shown["checkpoints"]] == [
        (2, ["latest"]),
        (1, []),
    ]


def test_each_interruption_is_charged_only_its_own_time(folder):
    story = started(folder)
    story.report(1, {"loss": 1}, seconds=10, save=True)
    story.report(2, {"loss": 1}, seconds=10)
    story.append("restart", trial="", cause="crashed", message="crashed: a worker died")
    story.start_workers(after=5)
    story.report(2, {"loss": 1}, seconds=12)
    story.end(Outcome("lost", "gone"))
    story.claim()
    story.start_workers(after=100)
    story.flush()
    first, second = view(story.run)["attempts"]
    same = {"resumed_from": 1, "lost_steps": 1}
    assert first["restarts"][0]["cost"] == pytest.approx({**same, "lost_seconds": 10, "idle_seconds": 5})
    assert first["cost"] == pytest.approx({**same, "lost_seconds": 12, "idle_seconds": 100})
    assert second["cost"] is None


@pytest.mark.parametrize(
    ("config", "counter", "first", "expected"),
    [
        ({"epochs": 10}, "epoch", 1, {"unit": "epoch", "done": 4, "total": 10, "seconds_left": 6}),
        ({"num_epochs": 10}, "epoch", 0, {"unit": "epoch", "done": 4, "total": 10, "seconds_left": 6}),
        ({"max_steps": 100, "epochs": 3}, "step", 1, {"unit": "step", "done": 4, "total": 100, "seconds_left": 96}),
        ({"max_steps": 100}, "epoch", 1, None),
        ({"epochs": 10}, "batch", 1, None),
        ({"epochs": True, "steps": -1}, "epoch", 1, None),
    ],
)
def test_progress_is_known_only_where_a_total_meets_its_counter(folder, config, counter, first, expected):
    shown = told(started(folder, config=config), [(count, {counter: count}) for count in range(first, first + 4)])
    assert shown["progress"] == (expected and pytest.approx(expected))


def test_a_finished_run_whose_epochs_count_from_zero_has_done_them_all(folder):
    story = started(folder, config={"epochs": 2})
    rows = [(step, {"step": step, "epoch": step // 3}) for step in range(1, 6)]
    assert told(story, rows)["progress"]["done"] == 1
    story.append("result", result={"checkpoint": None, "best_checkpoint": None, "metrics": {}})
    assert view(story.run)["progress"]["done"] == 2


def test_a_sweep_that_ray_ran_is_shown_with_its_trials_and_their_curves(folder):
    shutil.copytree(ROOT / "tests/fixtures/format-1-sweep", folder)
    shown = view(new_run(folder))
    assert [trial["status"] for trial in shown["trials"]] == ["finished", "errored"]
    assert [line["y"] for line in shown["charts"][0]["lines"]] == [[-1, -1, -1], [-2, -2]]
    assert shown["progress"]["total"] == 3


def test_only_numbers_get_curves_and_those_not_finite_are_gaps(folder):
    metrics = {"val": {"loss": float("nan"), "none": {}}, "huge": 10**400, "name": "x", "flag": True, "list": [1]}
    charts = told(started(folder), [(1, metrics)])["charts"]
    assert [(chart["name"], chart["lines"][0]["y"], chart["last"]) for chart in charts] == [
        ("val/loss", [None], "NaN"),
        ("huge", [None], "Infinity"),
    ]


def test_steps_that_go_backwards_are_drawn_in_the_order_of_their_reports(folder):
    shown = told(started(folder), [(step, {"step": step, "loss": 1}) for step in (5, 9, 5)])
    assert (shown["axis"], shown["charts"][0]["lines"][0]["x"]) == ("report", [1, 2, 3])


def test_the_ranking_metric_keeps_its_curve_among_too_many(folder):
    shown = told(started(folder, metric="m99"), [(1, {f"m{number}": 1 for number in range(100)})])
    assert (shown["charts"][0]["name"], len(shown["charts"]), shown["left_out"]) == ("m99", MAX_METRICS, True)


def test_a_long_series_stays_small_and_keeps_its_ends_spikes_and_gaps():
    series, odd = Series(MAX_POINTS), {777: 50.0, 54_321: -50.0, 99_999: float("inf")}
    for row in range(1, 200_001):
        series.add(row, row, odd.get(row, row % 7 / 7))
    assert len(series.rows) <= MAX_POINTS
    assert {1, 200_000, *odd} <= set(series.steps)
    assert max(after - before for before, after in zip(series.steps, series.steps[1:], strict=False)) < 2000


def test_a_refresh_reads_only_new_chunks(folder, monkeypatch):
    story, viewer, read, keys = started(folder), Viewer(), FolderStore.read, []
    for step in (1, 2, 3):
        story.report(step, {"loss": step}, save=True)
    view(story.run, viewer)
    story.report(4, {"loss": 4}, save=True)
    monkeypatch.setattr(FolderStore, "read", lambda self, key: keys.append(key) or read(self, key))
    assert view(story.run, viewer)["charts"][0]["lines"][0]["y"] == [1, 2, 3, 4]
    assert min(key for key in keys if "metrics" in key).endswith("000004.jsonl")


def test_a_long_history_is_read_over_several_refreshes(folder):
    story = started(folder)
    for step in (1, 2):
        story.report(step, {"loss": step}, save=True)
    reader, seen = RunReader(story.run), []
    while not reader.caught_up:
        reader.refresh(seconds=0)
        seen.append(reader.curves_of(story.run.journal.state).training.rows)
    assert seen == [1, 2, 2]


def test_a_damaged_chunk_is_counted_and_the_rest_is_drawn(folder):
    story = started(folder)
    Chunks(story.run.store, 1, "metrics").append(b'{"step": 1, "met')
    shown = told(story, [(2, {"loss": 2})])
    assert (shown["damaged_chunks"], shown["charts"][0]["lines"][0]["x"]) == (1, [2])


def test_a_job_whose_heartbeat_is_old_is_silent(folder):
    story = started(folder)
    assert view(story.run)["status"] == "running"
    story.run.store.write("attempts/1/heartbeat.json", json.dumps({"time": story.now - 120}).encode())
    assert view(story.run)["status"] == "silent"


def test_a_sweep_ranks_running_trials_too_and_draws_those_asked_for(folder):
    story = started(folder, metric="loss", sweep=Sweep(num_samples=6))
    for trial, loss, status in [("a", 3.0, "finished"), ("b", 1.0, "errored"), ("c", 2.0, "running")]:
        story.report(1, {"loss": loss}, trial=trial)
        metrics = {} if status == "running" else {"loss": loss}
        story.append("trial", trial=trial, status=status, params={"net": {"rate": float("inf")}}, metrics=metrics)
    shown = view(story.run, trials=["a", "unknown"])
    assert [trial["id"] for trial in shown["trials"]] == ["c", "a", "b"]
    assert shown["trials"][0]["params"] == {"net.rate": "Infinity"}
    assert [line["label"] for line in shown["charts"][0]["lines"]] == ["a"]
    assert (shown["progress"]["done"], shown["progress"]["total"]) == (2, 6)


def test_a_run_that_replaces_a_deleted_one_does_not_inherit_its_curves(folder):
    story, viewer = started(folder), Viewer()
    story.report(1, {"old": 1}, save=True)
    view(story.run, viewer)
    shutil.rmtree(folder)
    assert viewer.view(task_of(story.run.uri)) is None
    started(folder).report(1, {"new": 1}, save=True)
    assert [chart["name"] for chart in view(story.run, viewer)["charts"]] == ["new"]


def test_the_run_stays_in_view_while_its_xcom_is_cleared(folder):
    run, viewer = started(folder).run, Viewer()
    view(run, viewer)
    assert viewer.view(Task(IDENTITY, "queued", None))["uri"] == run.uri


def test_without_an_xcom_the_default_storage_is_looked_at(folder, tmp_path, monkeypatch):
    run = started(folder).run
    assert Viewer().view(Task(IDENTITY, None, None)) is None
    monkeypatch.setenv("AIRFLOW__XTRAIN__STORAGE", str(tmp_path))
    assert Viewer().view(Task(IDENTITY, None, None))["uri"] == run.uri


@pytest.mark.parametrize("other", [{"dag_id": "odels"}, {"run_id": "other"}, {"task_id": "rain"}, {"map_index": 0}])
def test_an_xcom_that_names_another_task_instances_run_is_ignored(folder, other):
    assert Viewer().view(task_of(started(folder).run.uri, replace(IDENTITY, **other))) is None


@pytest.mark.parametrize("pointer", ["text", [], {}, {"run_uri": 3}, {"run_uri": "{uri}", "aws_conn_id": []}])
def test_an_xcom_of_another_shape_is_ignored(folder, pointer):
    pointer = json.loads(json.dumps(pointer).replace("{uri}", started(folder).run.uri))
    assert Viewer().view(Task(IDENTITY, None, pointer)) is None


def test_an_xcom_cannot_choose_an_fsspec_filesystem(monkeypatch):
    run = started(task_uri("memory://tab", **vars(IDENTITY))).run
    with pytest.raises(InputError, match=r"\[xtrain\]"):
        view(run)
    monkeypatch.setenv("AIRFLOW__XTRAIN__STORAGE", "memory://tab")
    assert view(run)["uri"] == run.uri


def test_a_sweeps_best_checkpoint_is_its_best_trials_as_in_the_result(folder):
    story = started(folder, metric="loss", sweep=Sweep(num_samples=2))
    for trial, losses in {"early": [0.1, 0.9], "winner": [0.4, 0.5]}.items():
        for step, loss in enumerate(losses, 1):
            story.report(step, {"loss": loss}, trial=trial, save=True)
        story.append("trial", trial=trial, status="finished", params={}, metrics={"loss": losses[-1]})
    shown = view(story.run)

    assert [
        (checkpoint["trial"], checkpoint["step"]) for checkpoint in shown["checkpoints"] if "best" in checkpoint["tags"]
    ] == [("winner", 1)]
    assert [
        (checkpoint["trial"], checkpoint["step"])
        for checkpoint in in_full(story.run)["checkpoints"]
        if checkpoint["best"]
    ] == [("winner", 1)]
    assert shown["best_trial"] == "winner"


def test_trials_are_shown_as_queued_and_as_stopped_early(folder):
    story = started(folder, sweep=Sweep(num_samples=4))
    story.start_workers(trial="busy")
    for trial, status, iterations in [
        ("busy", "running", 0),
        ("next", "running", 0),
        ("cut", "finished", 1),
        ("full", "finished", 4),
    ]:
        story.append(
            "trial", trial=trial, status=status, params={}, iterations=iterations, stopped=status == "finished"
        )

    expected = {"busy": "running", "next": "queued", "cut": "stopped early", "full": "finished"}
    assert {trial["id"]: trial["status"] for trial in view(story.run)["trials"]} == expected


@pytest.mark.parametrize(
    ("phase", "status"), [("starting",) * 2, ("waiting",) * 2, ("stopping",) * 2, ("training", "running")]
)
def test_a_live_job_is_shown_with_what_it_is_doing(folder, phase, status):
    story = started(folder, config={"lr": 0.5})
    write_heartbeat(story.run.store, 1, 0, 0, phase=phase, phase_detail="Asked for 3 GPUs")
    shown = view(story.run)

    assert (shown["status"], shown["settings"]["config.lr"]) == (status, 0.5)
    assert shown["waiting_for"] == ("Asked for 3 GPUs" if phase == "waiting" else None)


def test_a_decorated_task_is_shown_by_its_functions_name(folder):
    story = Story(folder, Spec("xtrain_task:xtrain_main"))
    story.attempt = 1
    story.append("claim", job_id="j", cluster="", spec=story.spec, code="", fingerprint="", try_number=1, label="fit")
    assert view(story.run)["entrypoint"] == "fit"


def test_an_xcom_that_a_back_end_has_offloaded_is_followed(monkeypatch):
    backend = SimpleNamespace(deserialize_value={"file:///xcoms/1": {"run_uri": "/runs"}}.get)
    monkeypatch.setattr(
        "airflow.sdk.execution_time.xcom.XCom.deserialize_value", lambda row: backend.deserialize_value(row.value)
    )
    assert decoded('"file:///xcoms/1"') == decoded("file:///xcoms/1") == {"run_uri": "/runs"}


def test_each_stage_has_its_own_curves_also_after_it_starts_over(folder):
    story, viewer = Story(folder, Spec("", ray_script="main.py")), Viewer()
    story.claim()

    def train_stage(number, loss, **options):
        story.enter_stage(number, **options)
        story.start_workers()
        story.measure(None, steps_per_second=1)
        story.report(1, {"loss": loss}, save=True)

    def losses(stage=None):
        return view(story.run, viewer, stage=stage)["charts"][0]["lines"][0]["y"]

    train_stage(1, 10)
    assert losses() == [10]
    story.append("stage_result", result={})
    train_stage(2, 20)
    assert (losses(), losses(stage=1)) == ([20], [10])
    assert [stage["status"] for stage in view(story.run)["stages"]] == ["finished", "running"]
    train_stage(2, 30, reset=True)
    assert (losses(), losses(stage=1)) == ([30], [10])


def test_a_chunk_of_a_stage_that_began_after_the_journal_was_read_is_not_lost(folder, monkeypatch):
    story = Story(folder, Spec("", ray_script="main.py"))
    story.claim()
    reader, read = RunReader(new_run(folder)), Chunks.read

    def begin_stage_and_read(chunks, number):
        monkeypatch.setattr(Chunks, "read", read)
        story.enter_stage(1)
        story.report(1, {"loss": 5}, save=True)
        return read(chunks, number)

    monkeypatch.setattr(Chunks, "read", begin_stage_and_read)
    reader.refresh()
    assert reader.curves_of(reader.run.journal.state).training.rows == 1


def test_system_metrics_are_drawn_by_time_with_a_line_for_each_gpu_and_a_gap_at_a_restart(folder):
    story = started(folder)
    for use in (90.0, 80):
        story.now += 10
        story.measure(None, **{"gpu_use/a:0": use, "gpu_use/a:1": 50.0})
        story.start_workers(after=1)
    story.measure(3, learning_rate=0.1, steps_per_second="NaN", odd=None)
    shown = told(story, [(1, {"loss": 1})])

    lines = {chart["name"]: chart["lines"] for chart in shown["system_charts"]}
    assert lines["gpu_use"][0] == {"label": "a:0", "x": [10, 11, 21, 22], "y": [90, None, 80, None]}
    assert (len(lines["gpu_use"]), lines["learning_rate"][0]["y"]) == (2, [0.1])
    assert ([chart["name"] for chart in shown["charts"]], shown["damaged_chunks"]) == (["loss"], 0)


def test_a_hang_and_a_straggler_are_marked_with_their_rank(folder):
    story, node = started(folder), {"id": "1", "host": "gpu-7"}
    story.report(5, {"loss": 1}, save=True)
    story.append("straggler", trial="", rank=2, node=node, step=5, share=0.4, seconds=60)
    story.append("restart", trial="", cause="stall", message="stall", rank=3, step=6, node=node)
    story.append("restart", trial="", cause="crashed", message="crashed", rank=0, step=7)
    story.end(Outcome("collective", "timed out", rank=1, step=8, node=node))

    assert sorted(labels(view(story.run))) == [("Hang, rank 1", 8), ("Hang, rank 3", 6), ("Straggler, rank 2", 5)]


def test_each_attempt_shows_its_own_value_of_a_changed_setting_and_the_curve_marks_the_change(folder):
    story = started(folder, config={"lr": 0.1, "width": 8})
    for step, lr in enumerate([0.1, 0.01], start=1):
        story.report(step, {"loss": 1}, save=True)
        story.spec = replace(story.spec, config={"lr": lr, "width": 8})
        story.claim()
        story.start_workers()
    shown = told(story, [])

    assert [attempt["settings"] for attempt in shown["attempts"]] == [{"config.lr": lr} for lr in (0.1, 0.1, 0.01)]
    assert labels(shown) == [("Attempt 2", 1), ("Attempt 3: lr 0.1 → 0.01", 2)]


def test_progress_and_curves_follow_a_rewind_and_its_undoing(folder):
    story, viewer = night(folder, {"lr": 0.01, "steps": 200}), Viewer()
    story.end(Outcome("stopped", "by a person"))

    def reached():
        shown = view(story.run, viewer)
        assert shown["charts"] == view(story.run)["charts"]  # as a page that was opened only now has them
        return shown["progress"]["done"], shown["charts"][0]["lines"][0]["x"][-1], shown["undo_to"]

    assert reached() == (100, 100, None)
    rewind(story.run, 40)
    assert reached() == (40, 40, 100)
    story.claim()
    story.report(story.start_workers() + 1, {"step": 41, "loss": 9}, save=True)
    story.end(Outcome("stopped", "by a person"))
    assert reached() == (41, 41, 100)
    assert view(story.run, viewer)["attempts"][0]["cost"]["lost_steps"] == 60
    undo_rewind(story.run)
    assert reached() == (100, 100, None)
    assert [attempt["is_undone"] for attempt in view(story.run, viewer)["attempts"]] == [False, True]


def test_a_rewind_cuts_the_curves_while_the_next_attempt_has_no_workers_yet(folder):
    story = night(folder, {"lr": 0.01})
    story.end(Outcome("stopped", "by a person"))
    rewind(story.run, 40)
    story.claim()
    assert view(story.run)["step"] == 40


def test_a_rewind_cuts_the_history_of_its_own_stage_only(folder):
    story = Story(folder, Spec("", ray_script="main.py", keep_checkpoints=5))
    story.claim()
    for number in (1, 2, 3):
        story.enter_stage(number)
        for step in (1, 2, 3):
            story.report(step, {"loss": step}, save=step < 3)
    story.end(Outcome("stopped", "by a person"))
    rewind(story.run, 1, stage=3)
    rewind(story.run, 1, stage=2)

    assert [view(story.run, stage=number)["step"] for number in (1, 2, 3)] == [3, 1, 1]
    assert [len(surviving(read_lines(story.run, number))[""]) for number in (1, 2, 3)] == [3, 1, 1]


def test_a_scripts_total_comes_from_its_arguments(folder):
    story = started(folder, script="train.py", args=["--max-steps", "50"])
    assert told(story, [(10, {"step": 10})])["progress"]["total"] == 50


def test_a_sweeps_settings_have_its_search_space(folder):
    story = started(folder, sweep=Sweep({"lr": {"loguniform": [0.001, 0.1]}}, num_samples=4))
    assert view(story.run)["settings"]["search_space.lr.loguniform"] == "[0.001, 0.1]"


@pytest.mark.parametrize("may_read", [True, False])
def test_a_warm_starts_source_has_details_only_for_a_user_who_may_read_its_dag(folder, tmp_path, may_read):
    first = Story(task_uri(str(tmp_path), "base", "first:run", "train", 2), Spec("a:b"))
    first.claim(dag_run_id="first:run", task_path="train/2")
    first.report(7, {"epoch": 7, "loss": 0.5}, save=True)
    uri = first.run.uri_of(first.run.journal.state.kept()[-1].path)

    source = Viewer().source(task_of(night(folder, {"lr": 0.1}, uri).run.uri), {"base": may_read}.get)
    task = {"dag_id": "base", "run_id": "first:run", "task_id": "train", "map_index": 2}
    details = {"unit": "epoch", "step": 7, "metrics": {"loss": 0.5}, "task": task}
    assert source == {"uri": uri, **(details if may_read else {})}
