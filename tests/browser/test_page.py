"""The page and its endpoint, without the rest of Airflow. test_logins.py has them inside it."""

import socket
import threading
from dataclasses import replace
from urllib.parse import urlencode

import pytest
import uvicorn
from playwright.sync_api import expect

from airflow_provider_xtrain import protect_checkpoint
from airflow_provider_xtrain.lifecycle.reopening import rewind
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.ui.app import PERMISSIONS, app
from airflow_provider_xtrain.ui.database import read_task
from airflow_provider_xtrain.ui.locate import Identity, Task
from tests.browser import stories
from tests.support.browser import chart, screenshot
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def address():
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def folder(tmp_path_factory):
    return task_uri(str(tmp_path_factory.mktemp("runs")), "models", "nightly", "train")


@pytest.fixture
def show(address, page):
    """Opens the page on a story's run. The test fails if the page throws."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))

    def show(story, state="running", earlier=None):
        identity = Identity("models", "nightly", "train" if story else "other")
        before = [Task(replace(identity, run_id=name), None, {"run_uri": uri}) for name, uri in (earlier or {}).items()]
        task = Task(identity, state, story and {"run_uri": story.run.uri, "aws_conn_id": None}, None, before)
        app.dependency_overrides = {read_task: lambda: task, **dict.fromkeys(PERMISSIONS, lambda: None)}
        page.goto(f"{address}/?{urlencode({**vars(identity), 'map_index': '{MAP_INDEX}'})}")

    yield show
    app.dependency_overrides = {}
    assert errors == []


def in_both_themes(page, name):
    page.set_viewport_size({"width": 1100, "height": 600})
    for theme, ink in (("light", "rgb(24, 33, 47)"), ("dark", "rgb(232, 237, 245)")):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_css("color", ink)
        screenshot(page, f"{name}-{theme}", full_page=True)


def column(page, place):
    return page.locator(f"#trials tbody td:nth-child({place})").all_inner_texts()


def test_a_training_shows_its_progress_and_what_each_interruption_cost(page, show, folder):
    show(stories.training(folder))
    expect(page.locator("#summary")).to_contain_text("8,150 of 12,000About 58 min left")
    expect(page.locator("tr.restart .cost > *")).to_have_text(
        ["11 min 26 s", "Resumed from step 2,000", "640 steps trained again"]
    )
    expect(page.locator("tr.attempt").first).to_contain_text("780 steps trained again")
    expect(page.locator("#key")).to_contain_text("Lost, trained again")
    in_both_themes(page, "training")


def test_a_resume_shows_its_verdict(page, show, folder):
    story = stories.training(folder)
    resume = {"verdict": "differs", "from_step": 2000, "metric": "<b>loss", "step": 2010, "lost": 2.5, "again": 3.5}
    story.append("resume_checked", trial="", resume=resume)
    show(story)
    expect(page.locator("tr.verdict")).to_contain_text("<b>loss at step 2010 was 2.5, and is now 3.5")
    screenshot(page, "verdict", full_page=True)


def test_a_failure_shows_the_error_and_where_a_retry_resumes(page, show, folder):
    show(stories.failure(folder), "failed")
    expect(page.locator("#failure")).to_contain_text("Attempt 1 failed: user error on rank 3 after step 4,370")
    expect(page.locator("#failure")).to_contain_text("resumes from step 4000")
    expect(page.locator("figure", has_text="NaN")).to_have_count(1)
    page.locator("#failure summary").click()
    expect(page.locator("#failure pre")).to_be_visible()
    in_both_themes(page, "failure")


def test_a_sweeps_trials_sort_by_any_column(page, show, folder):
    show(stories.sweep(folder))
    expect(page.locator("#summary")).to_contain_text("10 of 16")
    accuracies = [float(text) for text in column(page, 4)[:-1]]
    assert accuracies == sorted(accuracies, reverse=True)
    in_both_themes(page, "sweep")
    for descending in (False, True):
        page.get_by_role("button", name="width").click()
        widths = [int(text) for text in column(page, 6)]
        assert widths == sorted(widths, reverse=descending)
        assert set(widths) == {64, 128, 256}


def test_only_ticked_trials_are_drawn(page, show, folder):
    show(stories.sweep(folder))
    expect(page.locator("#trials input:checked")).to_have_count(8)
    for name in [box.get_attribute("aria-label") for box in page.locator("#trials input:checked").all()]:
        page.get_by_label(name).uncheck()
    expect(page.locator("#key")).to_contain_text("No trial is ticked")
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
    expect(chart(page, "loss")).to_have_attribute("aria-label", "loss up to step 9000")
    assert 3500 < step_at_right_edge() < 4500
    page.mouse.dblclick(box["x"] + 100, middle)
    assert step_at_right_edge() == 9000


def test_a_checkpoints_uri_is_copied_whole(page, show, folder):
    story = stories.failure(folder)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    show(story)
    page.locator("#checkpoints .copy").first.click()
    expect(page.locator("#checkpoints .copy").first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == story.run.uri_of(story.run.journal.state.kept()[-1].path)


def test_what_users_wrote_stays_text(page, show, folder):
    markup = "<i id=made>x</i>"
    story = stories.Story(folder, Spec(markup, metric=markup, sweep=Sweep()))
    story.claim()
    story.append("trial", trial=markup, status="errored", params={markup: markup}, error=markup)
    story.report(1, {markup: 1.0}, trial=markup, save=True)
    story.append("restart", trial=markup, cause="crashed", message=markup)
    story.end(Outcome("user_error", markup, markup))
    show(story)
    for section in ("summary", "failure", "charts", "trials", "attempts", "checkpoints"):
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
    expect(page.locator("#key")).to_contain_text("No metrics have been reported")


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


def pixels_of(page, color):
    """How many of the first chart's are about this colour."""
    count = """(canvas, color) => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      const fits = (at) => data[at + 3] > 100 && color.every((value, place) => Math.abs(data[at + place] - value) < 8);
      return data.filter((_, at) => at % 4 === 0 && fits(at)).length;
    }"""
    return page.locator("#charts canvas").first.evaluate(count, color)


def test_a_run_shows_its_source_and_earlier_runs_with_what_differs(page, show, tmp_path):
    folders = {name: task_uri(str(tmp_path), "models", name, "train") for name in ("nightly", "<b>last</b>", "deleted")}
    last = stories.night(folders["<b>last</b>"], {"lr": 0.03, "note": "<img src=x>"})
    source = last.run.uri_of(last.run.journal.state.kept()[-1].path)
    earlier = {"<b>last</b>": last.run.uri, "deleted": f"{folders['deleted']}/gen-1", "forged": last.run.uri}
    show(stories.night(folders["nightly"], {"lr": 0.01}, source), earlier=earlier)

    expect(page.locator("#origin footer")).to_contain_text(f"Weights came from{source}")
    (row,) = page.locator("#origin tr").all_inner_texts()
    assert (
        " ".join(row.split())
        == '<b>last</b> source config.lr was 0.03, is 0.01 config.note was "<img src=x>", is unset'
    )
    amber = [0xF5, 0x9E, 0x0B]
    wait_for(lambda: pixels_of(page, amber) > 50)
    in_both_themes(page, "earlier")
    page.get_by_label("Draw <b>last</b>").uncheck()
    wait_for(lambda: pixels_of(page, amber) == 0)


def test_a_run_that_diverged_is_rewound_and_its_abandoned_steps_are_lost(page, show, folder):
    show(story := stories.night(folder, {"lr": 0.03}, diverges_at=73))

    expect(page.locator("#divergence")).to_contain_text("Diverged at step 73: loss is NaN or infinite.")
    expect(page.locator("#divergence")).to_contain_text(f"xtrain rewind {story.run.uri} --step 70")
    expect(page.locator("#checkpoints .badge.diverged")).to_have_count(3)
    in_both_themes(page, "diverged")

    story.end(Outcome("stopped", "its task was marked as failed"))
    rewind(story.run, 40)
    protect_checkpoint(story.run.uri_of(story.run.journal.state.kept()[0].path))
    expect(page.locator("#summary")).to_contain_text("Rewound to step 40")
    expect(page.locator("#divergence")).to_be_hidden()
    expect(page.locator("#checkpoints .badge")).to_have_text(["latest", "protected"])

    story.claim()
    story.report(story.start_workers(5) + 1, {"step": 41, "loss": 0.5}, save=True)
    story.append("result", result={"ended_early": True})
    expect(page.locator("#attempts")).to_contain_text("60 steps trained again")
    expect(page.locator("#key")).to_contain_text("Lost, trained again")
    expect(page.locator("#summary")).to_contain_text("Ended early")
