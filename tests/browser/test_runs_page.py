"""A DAG's Training runs tab, without the rest of Airflow."""

import pytest
from playwright.sync_api import expect

from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.ui.database import read_task, read_trainings
from airflow_provider_xtrain.ui.locate import Identity, Task
from tests.browser import stories
from tests.support.browser import chart, column, figure, in_both_themes, pixels_of
from tests.support.waiting import wait_for

AMBER = [0xF5, 0x9E, 0x0B]


@pytest.fixture
def show(address, page, overrides, tmp_path):
    """Opens the page on a run for each config, by its DAG run's id."""

    def show(configs, **options):
        tasks = {}
        for run_id, config in configs.items():
            identity = Identity(tmp_path.name, run_id, "train")
            story = stories.night(task_uri(str(tmp_path), **vars(identity)), config, **options)
            story.end(Outcome("stopped", "by a person"))
            tasks[run_id] = Task(identity, "failed", {"run_uri": story.run.uri})
        overrides[read_trainings] = lambda: list(tasks.values())
        overrides[read_task] = lambda run_id: tasks[run_id]
        page.goto(f"{address}/runs.html?dag_id={tmp_path.name}")

    return show


def test_runs_sort_by_the_settings_that_differ_and_any_are_drawn_together(page, show):
    rates = [0.03, 0.002, 0.1, 0.01, 0.05, 0.00020512]
    show({f"night-{place}": {"lr": lr, "width": 64} for place, lr in enumerate(rates)})
    expect(page.locator("#runs input:checked")).to_have_count(4)
    headings = [text for text in page.locator("#runs th").all_inner_texts() if text]
    assert headings == ["DAG run", "Task", "Status", "Best loss", "Run time", "config.lr", "Attempts", "Started"]
    wait_for(lambda: pixels_of(chart(page, "loss"), AMBER) > 50)
    in_both_themes(page, "compare")

    page.get_by_role("button", name="Best loss").click()
    assert column(page, "runs", "config.lr") == [str(lr) for lr in sorted(rates, reverse=True)]
    page.get_by_label("Draw train of night-1").uncheck()
    wait_for(lambda: pixels_of(chart(page, "loss"), AMBER) == 0)
    page.get_by_label("Draw train of night-5").check()
    wait_for(lambda: pixels_of(chart(page, "loss"), AMBER) > 50)
    page.mouse.move(0, 0)
    for key in ("Home", "ArrowUp"):
        chart(page, "loss").press(key)
    expect(figure(page, "loss").locator(".readout")).to_have_text("train of night-5, step 13.199")


def test_a_thousand_runs_are_sorted_paged_filtered_and_drawn_by_keyboard(page, show):
    show({f"night-{number}": {"lr": (number + 1) / 10_000} for number in range(1000)}, steps=10)
    expect(page.locator("#runs h2")).to_have_text("RunsThe newest 1,000 runs, with the settings that differ.")
    expect(page.locator("#runs tbody tr")).to_have_count(25)

    page.get_by_role("button", name="config.lr").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    assert column(page, "runs", "DAG run")[0] == "night-999"
    page.get_by_role("button", name="Next").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".pager")).to_contain_text("51 to 75 of 1,000")

    page.get_by_label("Filter runs").press_sequentially("night-777")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    page.get_by_label("Draw train of night-777").focus()
    page.keyboard.press("Space")
    expect(page.get_by_label("Draw train of night-777")).to_be_checked()
    expect(page.get_by_label("Draw train of night-777")).to_be_focused()


def test_run_ids_and_settings_stay_text(page, show):
    markup = "<i id=made>x</i>"
    show({markup: {"lr": 0.1, markup: markup, "constructor": 1}, "other": {"lr": 0.1}}, steps=10)
    expect(page.locator("#runs tbody tr")).to_have_count(2)
    assert (column(page, "runs", "DAG run")[0], column(page, "runs", f"config.{markup}")[0]) == (markup, markup)
    expect(page.locator("#made")).to_have_count(0)


def test_a_dag_without_trainings_has_an_empty_state(page, show):
    show({})
    expect(page.locator("#empty")).to_contain_text("This DAG has no training runs")
