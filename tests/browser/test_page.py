"""The Training tab and its endpoint, without the rest of Airflow. test_logins.py has them inside it."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from airflow_provider_xtrain import protect_checkpoint
from airflow_provider_xtrain.lifecycle.reopening import rewind
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.ui.database import read_task
from airflow_provider_xtrain.ui.locate import Identity, Task
from tests.browser import stories
from tests.support.browser import axis_labels, chart, column, figure, in_both_themes, pixels_of, screenshot
from tests.support.waiting import wait_for

BLUE = [0x25, 0x63, 0xEB]


@pytest.fixture
def folder(tmp_path):
    return task_uri(str(tmp_path), "models", "nightly", "train")


@pytest.fixture
def show(address, page, overrides):
    """Opens the page on a story's run."""

    def show(story, state="running"):
        identity = Identity("models", "nightly", "train" if story else "other")
        task = Task(identity, state, story and {"run_uri": story.run.uri, "aws_conn_id": None})
        overrides[read_task] = lambda: task
        page.goto(f"{address}/?{urlencode({**vars(identity), 'map_index': '{MAP_INDEX}'})}")

    return show


def test_a_training_shows_its_progress_and_what_each_interruption_cost(page, show, folder):
    show(stories.training(folder))
    expect(page.locator("#summary")).to_contain_text("8,150 of 12,000About 58 min left")
    expect(page.locator("tr.restart .cost > *")).to_have_text(
        ["9 min 36 s", "640 steps lost", "Resumed from step 2,000"]
    )
    expect(page.locator("tr.restart .waited")).to_have_text("1 min 50 s")
    expect(page.locator("#summary")).to_contain_text("Lost work21 min 18 sBesides 7 min 40 s of waiting")
    expect(page.locator("tr.attempt").first).to_contain_text("780 steps lost")
    expect(page.locator("#metrics .keys")).to_contain_text("Lost work")
    in_both_themes(page, "training")


def test_a_resume_shows_its_verdict(page, show, folder):
    story = stories.training(folder)
    resume = {"verdict": "differs", "from_step": 5000, "metric": "<b>loss", "step": 2010, "lost": 2.5, "again": 3.5}
    story.append("resume_checked", trial="", resume=resume)
    show(story)
    expect(page.locator("tr.verdict")).to_contain_text("<b>loss at step 2010 was 2.5, and is now 3.5")
    expect(chart(page, "loss")).to_have_attribute("aria-description", re.compile("Attempt 2: differs at step 5,000"))


def test_a_failure_shows_the_error_and_where_a_retry_resumes(page, show, folder):
    show(stories.failure(folder), "failed")
    expect(page.locator("#failure")).to_contain_text("Attempt 1 failed: user error on rank 3 after step 4,370")
    expect(page.locator("#failure")).to_contain_text("resumes from step 4000")
    expect(page.locator("figure", has_text="NaN")).to_have_count(1)
    page.locator("#failure summary").click()
    expect(page.locator("#failure pre")).to_be_visible()
    in_both_themes(page, "failure")


def test_a_sweeps_trials_sort_by_any_column_and_its_parameters_are_plotted(page, show, folder):
    show(stories.sweep(folder))
    expect(page.locator("#summary")).to_contain_text("10 of 16")
    accuracies = [float(text) for text in column(page, "trials", "accuracy")[:-1]]
    assert accuracies == sorted(accuracies, reverse=True)
    expect(page.locator("#parameters h3")).to_have_text(["lr", "width"])
    dots = page.get_by_role("img", name="accuracy against lr").locator(".dot")
    expect(dots).to_have_count(12)
    assert dots.last.bounding_box()["y"] == min(dot.bounding_box()["y"] for dot in dots.all())  # the best is on top
    in_both_themes(page, "sweep")
    for descending in (False, True):
        page.get_by_role("button", name="width").click()
        widths = [int(text) for text in column(page, "trials", "width")]
        assert widths == sorted(widths, reverse=descending)
        assert set(widths) == {64, 128, 256}


def test_only_ticked_trials_are_drawn(page, show, folder):
    show(stories.sweep(folder))
    expect(page.locator("#trials input:checked")).to_have_count(8)
    for name in [box.get_attribute("aria-label") for box in page.locator("#trials input:checked").all()]:
        page.get_by_label(name).uncheck()
    expect(page.locator("#metrics")).to_contain_text("No trial is ticked")
    page.get_by_label("Draw 7c1e4_00004").check()
    expect(chart(page, "loss")).to_have_attribute("aria-label", "loss up to epoch 3")


def test_the_curve_grows_without_a_reload_and_keeps_its_zoom(page, show, folder):
    story = stories.training(folder)
    show(story)
    box = chart(page, "loss").locator(".u-over").bounding_box()
    middle = box["y"] + 50

    def step_at_right_edge():
        page.mouse.move(box["x"] + box["width"] - 2, middle, steps=2)
        return int(page.locator("figure:has(h3:text-is('loss')) .readout span").inner_text()[5:].replace(",", ""))

    page.mouse.move(box["x"] + 10, middle)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, middle, steps=4)
    page.mouse.up()
    story.report(9000, {"step": 9000, "loss": 2.0})
    story.flush()
    expect(chart(page, "loss")).to_have_attribute("aria-label", "loss up to step 9,000")
    assert 3500 < step_at_right_edge() < 4500
    page.mouse.dblclick(box["x"] + 100, middle)
    assert step_at_right_edge() == 9000


def test_a_refresh_replaces_only_the_parts_that_changed(page, show, folder):
    story = stories.training(folder)
    show(story)
    expect(page.locator("#summary")).to_contain_text("8,150")
    parts = [page.locator(f"#{name} table").element_handle() for name in ("attempts", "checkpoints")]
    story.report(9000, {"step": 9000, "val_loss": 2.0}, save=True)
    expect(page.locator("#checkpoints")).to_contain_text("9,000")
    assert [part.evaluate("element => element.isConnected") for part in parts] == [True, False]


def test_a_checkpoints_uri_is_copied_whole(page, show, folder):
    story = stories.failure(folder)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    show(story)
    page.locator("#checkpoints button[title]").first.click()
    expect(page.locator("#checkpoints button[title]").first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == story.run.uri_of(story.run.journal.state.kept()[-1].path)


def test_what_users_wrote_stays_text(page, show, folder):
    markup = "<i id=made>x</i>"
    story = stories.Story(folder, Spec(markup, metric=markup, sweep=Sweep()))
    story.claim()
    story.append("trial", trial=markup, status="errored", params={markup: markup}, error=markup)
    story.append("trial", trial="other", status="finished", params={markup: 1}, metrics={markup: 2})
    story.report(1, {markup: 1.0}, trial=markup, save=True)
    story.append("restart", trial=markup, cause="crashed", message=markup)
    story.end(Outcome("user_error", markup, markup))
    show(story)
    for section in ("summary", "failure", "metrics", "trials", "parameters", "attempts", "checkpoints", "config"):
        expect(page.locator(f"#{section}")).to_contain_text(markup)
    expect(page.locator("#made")).to_have_count(0)


def test_a_logarithmic_scale_bears_values_that_it_cannot_show(page, show, folder):
    story = stories.Story(folder, Spec("train:main"))
    story.claim()
    for step, value in enumerate([1.0, 0.0, -1.0, float("inf"), 1e-9], start=1):
        story.report(step, {"some": value, "none": float("nan"), "negative": -1})
    story.flush()
    show(story)
    expect(page.locator("figure")).to_have_count(3)
    for button in page.get_by_role("button", name="log", exact=True).all():
        button.click()
        expect(button).to_have_attribute("aria-pressed", "true")
    expect(page.locator("figure canvas")).to_have_count(3)


def test_a_job_that_has_not_reported_says_so(page, show, folder):
    story = stories.Story(folder, Spec("train:main"))
    story.claim()
    show(story)
    expect(page.locator("#metrics")).to_contain_text("No metrics have been reported")


def test_another_kind_of_task_has_an_empty_state(page, show):
    show(None, "success")
    expect(page.locator("#empty")).to_contain_text("This task has no training")


def test_the_last_data_stays_while_airflow_is_away(page, show, folder):
    show(stories.training(folder))
    expect(chart(page, "loss")).to_be_visible()
    page.route("**/api/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_have_text("Airflow does not answer.")
    expect(chart(page, "loss")).to_be_visible()
    page.unroute("**/api/**")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_task_that_failed_before_its_job_points_to_the_log(page, show):
    show(None, "failed")
    expect(page.locator("#empty")).to_contain_text("The Logs tab has its error")


def test_a_job_that_waits_for_resources_says_so_and_gives_no_time_left(page, show, folder):
    story = stories.training(folder)
    write_heartbeat(story.run.store, 2, 0, 0, phase="waiting", phase_detail="Asked for 8 x (1 GPU)")
    show(story)
    expect(page.locator("#summary")).to_contain_text("WaitingAsked for 8 x (1 GPU)")
    expect(page.locator("#summary")).not_to_contain_text("left")


def test_the_summary_has_the_useful_share_of_all_attempts(page, show, folder):
    story = stories.training(folder)
    write_heartbeat(story.run.store, 1, 0, 0, time_spent={"starting": 10, "training": 40, "unsaved": 10})
    write_heartbeat(story.run.store, 2, 0, 0, time_spent={"saving": 5, "training": 45})
    show(story)
    expect(page.locator("#summary")).to_contain_text("Useful time75%10 s starting, 5 s saves, 10 s redone")


def test_a_warm_start_shows_its_sources_step_and_metrics_with_a_link(page, show, folder, tmp_path):
    first = stories.Story(task_uri(str(tmp_path), "models", "<b>first", "train"), Spec("model:train"))
    first.claim(dag_run_id="<b>first", task_path="train")
    first.report(80, {"step": 80, "loss": 0.25}, save=True)
    show(stories.night(folder, {"lr": 0.01}, first.run.uri_of(first.run.journal.state.kept()[-1].path)))

    expect(page.locator("#source")).to_contain_text("train of <b>firststep 80loss 0.25")
    link = "../dags/models/runs/%3Cb%3Efirst/tasks/train/plugin/training"
    expect(page.locator("#source a")).to_have_attribute("href", link)


def test_a_run_that_diverged_is_rewound_and_its_abandoned_steps_are_lost(page, show, folder):
    story = stories.night(folder, {"lr": 0.03}, diverges_at=73)
    show(story)

    expect(page.locator("#divergence")).to_contain_text("Diverged at step 73: loss is NaN or infinite")
    expect(page.locator("#divergence")).to_contain_text("step 50 (loss=0.8694)")
    expect(page.locator("#checkpoints .badge.diverged")).to_have_count(5)
    in_both_themes(page, "diverged")
    page.get_by_role("button", name="Rewind to step 50").click()
    expect(page.get_by_role("dialog")).to_contain_text("must be stopped first")
    screenshot(page, "dialog")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Rewind to step 50")).to_be_focused()

    story.end(Outcome("stopped", "its task was marked as failed"))
    rewind(story.run, 40)
    protect_checkpoint(story.run.uri_of(story.run.journal.state.kept()[0].path))
    expect(page.locator("#summary")).to_contain_text("Rewound to step 40")
    expect(page.locator("#divergence")).to_be_hidden()
    expect(page.locator("#checkpoints .badge")).to_have_text(["best", "latest", "protected"])

    story.claim()
    story.report(story.start_workers(5) + 1, {"step": 41, "loss": 0.5}, save=True)
    story.append("result", result={"ended_early": True})
    expect(page.locator("#attempts")).to_contain_text("60 steps lost")
    expect(page.locator("#metrics .keys")).to_contain_text("Lost work")
    expect(page.locator("#summary")).to_contain_text("Ended early")


def test_neither_outliers_nor_lost_steps_set_the_scale_and_huge_values_have_short_labels(page, show, folder):
    story = stories.night(folder, {"lr": 0.03}, diverges_at=73)
    story.report(101, {"step": 101, "loss": 1e38})  # beyond what a canvas can place
    story.flush()
    show(story)
    ignoring = page.locator("#metrics").get_by_label("Ignore outliers")
    expect(figure(page, "loss")).to_contain_text("20 outliers cut off")

    wait_for(lambda: pixels_of(chart(page, "loss"), BLUE) > 50)
    huge = axis_labels(page, ignoring.uncheck)
    assert all(re.fullmatch(r"0|[\d.]{1,4}e3\d", label) for label in huge), huge
    assert max(map(float, axis_labels(page, ignoring.check))) < 5
    powers = axis_labels(page, figure(page, "loss").get_by_role("button", name="log").click)
    assert 3 <= len(powers) <= 7
    assert max(map(len, powers)) <= 7
    figure(page, "loss").get_by_role("button", name="log").click()

    story.end(Outcome("stopped", "by a person"))
    rewind(story.run, 40)
    expect(chart(page, "loss")).to_have_attribute("aria-label", "loss up to step 40")
    assert max(map(float, axis_labels(page, ignoring.uncheck))) < 5


@pytest.mark.parametrize(
    "values",
    [
        [0.1] * 70 + [0.1 + 0.03 * step for step in range(30)],
        [10 * 0.8**step for step in range(100)],
        [1e-3] * 97 + [1e-4] * 3,
        [0] * 97 + [1] * 3,
    ],
    ids=["a late rise", "a steep fall", "a schedule's step", "a count"],
)
def test_an_ordinary_curve_has_no_outliers(page, show, folder, values):
    story = stories.Story(folder, Spec("train:main"))
    story.claim()
    for step, value in enumerate(values):
        story.report(step, {"value": value})
    story.flush()
    show(story)
    wait_for(lambda: pixels_of(chart(page, "value"), BLUE) > 50)
    expect(figure(page, "value")).not_to_contain_text("cut off")


def test_a_curve_is_smoothed_read_and_zoomed_by_keyboard(page, show, folder):
    story = stories.Story(folder, Spec("train:main"))
    story.claim()
    for step in range(1, 101):
        story.report(step, {"loss": 1 + step % 2})
    story.flush()
    show(story)
    readout = figure(page, "loss").locator(".readout")
    raw = wait_for(lambda: pixels_of(chart(page, "loss"), BLUE))

    page.locator("#metrics").get_by_label("Smoothing").press("End")
    wait_for(lambda: 0 < pixels_of(chart(page, "loss"), BLUE) < raw / 3)
    screenshot(page, "smoothed")
    for key, shown in [("ArrowLeft", "step 992"), ("Home", "step 12"), ("+", None), ("End", "step 501"), ("-", None)]:
        chart(page, "loss").press(key)
        if shown:
            expect(readout).to_have_text(shown)
    chart(page, "loss").press("End")
    expect(readout).to_have_text("step 1001")


def test_a_stopped_run_says_that_a_clear_resumes_it(page, show, folder):
    story = stories.training(folder)
    story.end(Outcome("stopped", "its task was marked as failed"))
    show(story, "failed")
    expect(page.locator("#summary")).to_contain_text("StoppedA clear resumes it from step 8,000")


def test_the_jobs_own_measurements_hangs_stragglers_and_left_out_nodes_are_shown(page, show, folder):
    story, node = stories.training(folder), {"id": "7", "host": "gpu-7"}
    story.append("straggler", trial="", rank=2, node=node, step=7000, share=0.4, seconds=60)
    story.append("restart", trial="", cause="stall", message="stall: no step for 10 min", rank=3, step=8150, node=node)
    story.append("node_left_out", node=node, reason="it hung twice")
    show(story)

    expect(page.locator("#system h3")).to_have_text(
        ["Learning rate", "Optimizer steps per second", "GPU use", "GPU memory"]
    )
    marks = re.compile("Straggler, rank 2 at step 7,000")
    expect(chart(page, "loss")).to_have_attribute("aria-description", marks)
    expect(chart(page, "GPU use")).to_have_attribute("aria-description", re.compile("Hang, rank 3 at 2 h"))
    expect(page.locator("tr.restart").last).to_contain_text("on rank 3 (gpu-7) after step 8,150")
    expect(page.locator("tr.straggler")).to_contain_text("rank 2 (gpu-7) 40% of the time")
    expect(page.locator("tr.node")).to_contain_text("gpu-7: it hung twice")
    in_both_themes(page, "troubles")


def test_the_page_follows_a_programs_current_stage_until_the_reader_picks_one(page, show, folder):
    story = stories.Story(folder, Spec("", ray_script="main.py"))
    story.claim()
    story.enter_stage(1, "Tuner", {"search_space.lr": "loguniform(0.001, 0.1)"}, sweep=vars(Sweep()), metric="score")
    for number in (1, 2):
        story.report(3, {"score": number}, trial=f"t{number}")
        story.append("trial", trial=f"t{number}", status="finished", params={"lr": number}, metrics={"score": number})
    show(story)
    expect(page.locator("#trials tbody tr")).to_have_count(2)

    story.append("stage_result", result={})
    story.enter_stage(2, settings={"config.lr": 0.1})
    story.report(7, {"loss": 1}, save=True)
    expect(page.locator("#metrics h3")).to_have_text(["loss"])
    expect(page.locator("#trials")).to_be_hidden()
    expect(page.get_by_label("Stage 2: TorchTrainer")).to_be_checked()

    page.get_by_label("Stage 1: Tuner").check()
    expect(page.locator("#metrics h3")).to_have_text(["score"])
    expect(page.locator("#config")).to_contain_text("search_space.lrloguniform(0.001, 0.1)")
    in_both_themes(page, "stages")
    story.enter_stage(2, reset=True)
    story.report(2, {"loss": 1}, save=True)
    page.get_by_label("Stage 2: TorchTrainer").check()
    expect(chart(page, "loss")).to_have_attribute("aria-label", "loss up to step 2")
