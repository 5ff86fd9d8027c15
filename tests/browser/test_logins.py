"""The tabs inside a real Airflow that asks for logins. Its tasks train in their own process, so it needs no Ray."""

import json
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.folder import Run
from tests.browser import journey
from tests.browser.auth import logged_in_as, login_settings
from tests.browser.stories import Story
from tests.support.browser import chart, confirm, log_in, open_training_tab, screenshot, task_page, trigger_from_form
from tests.support.waiting import wait_for

RUN_ID = "nightly_2026-01-01T00:00:00+00:00"
EDITS = ("stop", "finish", "rewind", "undo_rewind", "protect", "unprotect")


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    env = {**login_settings(home), "OMP_NUM_THREADS": "1"}  # on a busy machine, more threads make torch far slower
    with LocalAirflow(home, Path(__file__).with_name("dags"), env) as airflow:
        airflow.services.pop("triggerer").stop(grace=0)
        airflow.http.headers.update(logged_in_as(airflow, "owner"))
        plugins = [plugin["name"] for plugin in airflow.api("GET", "plugins")["plugins"]]
        assert "xtrain" in plugins, "The entry point `airflow.plugins` is not installed. Run `make install`."
        yield airflow


@pytest.fixture(scope="module")
def private_run(airflow, s3):
    """Two mapped tasks with runs on S3, which only a connection in the database reaches. A third names the first's."""
    uris = []
    for index in range(2):
        folder = task_uri(f"s3://{s3.bucket}/tab", "private", RUN_ID, "publish", index)
        story = Story(folder, Spec("train:main"), access=s3.access())
        story.claim()
        story.report(100 + index, {"loss": 0.5}, save=True)
        story.end(Outcome("stopped", "by a person"))
        uris.append(story.run.uri)
    keys = {"login": "test-key", "password": "test-secret", "extra": json.dumps({"endpoint_url": s3.endpoint})}
    airflow.api("POST", "connections", json={"connection_id": "store", "conn_type": "aws", **keys})
    wait_for(lambda: airflow.http.get("/api/v2/dags/private").is_success, every=1)
    order = {"dag_run_id": RUN_ID, "logical_date": None, "conf": {"run_uris": [*uris, uris[0]]}}
    airflow.api("POST", "dags/private/dagRuns", json=order)
    wait_for(lambda: airflow.api("GET", f"dags/private/dagRuns/{RUN_ID}")["state"] == "success", every=1)
    return [Run(uri, s3.access()) for uri in uris]


def ask(airflow, headers, dag="private", action=None, **query):
    query = {"run_id": RUN_ID, "task_id": "publish", "map_index": 0, **query}
    url = f"{airflow.url}/xtrain/api/dags/{dag}/training"
    if action:
        return httpx.post(f"{url}/{action}", params=query, headers=headers, trust_env=False, timeout=60)
    return httpx.get(url, params=query, headers=headers, trust_env=False, timeout=60)


def test_a_user_with_access_reads_a_run_through_its_aws_connection(airflow, private_run):
    reply = ask(airflow, logged_in_as(airflow, "owner"))
    assert reply.status_code == 200, reply.text
    assert reply.json()["run"]["step"] == 100


def test_an_anonymous_request_is_refused(airflow, private_run):
    assert ask(airflow, {}).status_code == 401
    assert ask(airflow, {"Authorization": "Bearer made-up"}).status_code == 403


def test_a_user_without_access_to_the_dag_is_refused(airflow, private_run):
    reader = logged_in_as(airflow, "reader")
    assert ask(airflow, reader).status_code == 403
    assert ask(airflow, reader, dag_id="digits").status_code == 403
    assert ask(airflow, reader, dag="digits", dag_id="private").status_code == 404
    assert ask(airflow, reader, dag="~").status_code == 404


def test_an_xcom_that_names_another_tasks_run_shows_nothing(airflow, private_run):
    assert ask(airflow, logged_in_as(airflow, "owner"), map_index=2).json()["run"] is None


def test_the_page_tells_a_refused_user_why(page, airflow, private_run):
    log_in(page, airflow, "reader")
    page.goto(f"{airflow.url}/xtrain/?dag_id=private&run_id=any&task_id=publish")
    expect(page.locator("#empty")).to_contain_text("You need permission")


def test_a_mapped_task_shows_its_own_run_in_airflows_theme(page, airflow, private_run):
    log_in(page, airflow, "owner")
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.goto(task_page(airflow, "private", RUN_ID, "publish", map_index=1))
    tab = open_training_tab(page)
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to step 101")
    expect(tab.locator("html")).to_have_class("dark")
    screenshot(page, "mapped-dark")


def test_the_list_of_runs_is_as_private_as_its_runs(airflow, private_run):
    url = f"{airflow.url}/xtrain/api/dags/private/trainings"
    assert sorted(row["map_index"] for row in airflow.http.get(url).json()["runs"]) == [0, 1]
    assert httpx.get(url, headers=logged_in_as(airflow, "reader"), trust_env=False).status_code == 403
    assert httpx.get(url, trust_env=False).status_code == 401


def test_actions_need_a_login_and_their_permission(airflow, private_run):
    reader, editor = logged_in_as(airflow, "reader"), logged_in_as(airflow, "editor")
    for action in (*EDITS, "download"):
        assert ask(airflow, {}, action=action).status_code == 401
        assert ask(airflow, editor, action=action).status_code == 403
    for action in EDITS:
        assert ask(airflow, reader, dag="digits", action=action).status_code == 403
        assert ask(airflow, editor, dag="digits", action=action).status_code == 404


def test_an_action_is_refused_unless_it_comes_from_airflows_own_page(airflow, private_run):
    owner = logged_in_as(airflow, "owner")
    name = private_run[0].journal.state.kept()[0].path.rpartition("/")[2]
    elsewhere = [{"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:9"}]
    for headers in [*elsewhere, {"Origin": "null"}]:
        for action in (*EDITS, "download"):
            assert ask(airflow, owner | headers, action=action, checkpoint=name).status_code == 403
    assert airflow.http.get("/xtrain/api/dags/private/training/protect").status_code in (404, 405)
    assert private_run[0].journal.read().protected == {}

    assert ask(airflow, owner | {"Origin": airflow.url}, action="protect", checkpoint=name).status_code == 200
    assert len(private_run[0].journal.read().protected) == 1


def test_a_refused_download_says_why_and_finishing_clears_only_its_own_map_index(page, airflow, private_run):
    def try_numbers():
        instances = airflow.api("GET", f"dags/private/dagRuns/{RUN_ID}/taskInstances/publish/listMapped")
        return [instance["try_number"] for instance in instances["task_instances"]]

    log_in(page, airflow, "owner").goto(task_page(airflow, "private", RUN_ID, "publish", map_index=1))
    tab = open_training_tab(page)
    page.route("**/download?*", lambda route: route.continue_(url=route.request.url + "-dropped"))
    tab.get_by_role("button", name="Download").click()
    tab.get_by_role("dialog").get_by_role("button", name="Download").click()
    confirm(tab, "Close", says="The run no longer keeps this checkpoint.")

    tab.get_by_role("button", name="Finish early").click()
    confirm(tab, "Finish", says="checkpoint of step 101")
    assert private_run[1].journal.read().result["ended_early"]
    wait_for(lambda: try_numbers() == [1, 2, 1], every=1)


def test_a_reader_compares_runs(page, airflow):
    journey.compare_runs(log_in(page, airflow, "reader"), airflow)


def test_clearing_a_failed_task_continues_its_curve(page, airflow):
    journey.fail_clear_and_resume(log_in(page, airflow, "editor"), airflow, learning_rate="2.05e-3")


@pytest.mark.parametrize("typed", ["0.001", "2.05e-4"])
def test_the_examples_form_sends_the_learning_rate_as_it_was_typed(page, airflow, typed):
    wait_for(lambda: airflow.http.get("/api/v2/dags/digits").is_success, every=1)
    run_id = trigger_from_form(
        log_in(page, airflow, "editor"), airflow, "digits", {"Learning rate": typed, "Epochs": 1}
    )
    assert airflow.api("GET", f"dags/digits/dagRuns/{run_id}")["conf"]["lr"] == typed


def test_an_editor_stops_a_run_and_later_finishes_it_early(page, readers_page, airflow):
    journey.stop_resume_and_finish(log_in(page, airflow, "editor"), log_in(readers_page, airflow, "reader"), airflow)


def test_an_editor_rewinds_undoes_and_protects_and_a_reader_downloads(page, readers_page, airflow):
    journey.diverge_rewind_and_undo(log_in(page, airflow, "editor"), log_in(readers_page, airflow, "reader"), airflow)


def test_a_scripts_resume_is_marked_with_its_verdict(page, airflow):
    journey.resume_a_script(log_in(page, airflow, "reader"), airflow)
