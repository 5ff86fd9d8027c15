"""The tab inside a real Airflow that asks for logins. Stand-ins take the place of trainings, so it needs no Ray."""

import json
import os
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from tests.browser.journey import fail_clear_and_resume
from tests.browser.stories import Story
from tests.support.browser import chart, log_in, open_training_tab, screenshot, task_page
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
PASSWORDS = {"owner": "owner's password", "stranger": "stranger's password"}
RUN_ID = "nightly_2026-01-01T00:00:00+00:00"


def logged_in_as(airflow, name):
    reply = airflow.http.post("/auth/token", json={"username": name, "password": PASSWORDS[name]})
    return {"Authorization": f"Bearer {reply.json()['access_token']}"}


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "passwords.json").write_text(json.dumps(PASSWORDS))
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent.parent), os.environ.get("PYTHONPATH")])),
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.browser.auth.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "owner:admin,stranger:viewer",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        "AIRFLOW__XTRAIN__STORAGE": str(home / "runs"),
    }
    with LocalAirflow(home, HERE / "dags", env) as airflow:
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
        uris.append(story.run.uri)
    keys = {"login": "test-key", "password": "test-secret", "extra": json.dumps({"endpoint_url": s3.endpoint})}
    airflow.api("POST", "connections", json={"connection_id": "store", "conn_type": "aws", **keys})
    wait_for(lambda: airflow.http.get("/api/v2/dags/private").is_success, every=1)
    order = {"dag_run_id": RUN_ID, "logical_date": None, "conf": {"run_uris": [*uris, uris[0]]}}
    airflow.api("POST", "dags/private/dagRuns", json=order)
    wait_for(lambda: airflow.api("GET", f"dags/private/dagRuns/{RUN_ID}")["state"] == "success", every=1)


def ask(airflow, headers, dag="private", **query):
    query = {"run_id": RUN_ID, "task_id": "publish", "map_index": 0, **query}
    return httpx.get(
        f"{airflow.url}/xtrain/api/dags/{dag}/training", params=query, headers=headers, trust_env=False, timeout=60
    )


def test_a_user_with_access_reads_a_run_through_its_aws_connection(airflow, private_run):
    reply = ask(airflow, logged_in_as(airflow, "owner"))
    assert reply.status_code == 200, reply.text
    assert reply.json()["run"]["step"] == 100


def test_an_anonymous_request_is_refused(airflow, private_run):
    assert ask(airflow, {}).status_code == 401
    assert ask(airflow, {"Authorization": "Bearer made-up"}).status_code == 403


def test_a_user_without_access_to_the_dag_is_refused(airflow, private_run):
    stranger = logged_in_as(airflow, "stranger")
    assert ask(airflow, stranger).status_code == 403
    assert ask(airflow, stranger, dag_id="digits").status_code == 403
    assert ask(airflow, stranger, dag="digits", dag_id="private").status_code == 404
    assert ask(airflow, stranger, dag="~").status_code == 404


def test_an_xcom_that_names_another_tasks_run_shows_nothing(airflow, private_run):
    assert ask(airflow, logged_in_as(airflow, "owner"), map_index=2).json() == {"task_state": "success", "run": None}


def test_the_page_tells_a_refused_user_why(page, airflow, private_run):
    log_in(page, airflow, "stranger", PASSWORDS["stranger"])
    page.goto(f"{airflow.url}/xtrain/?dag_id=private&run_id=any&task_id=publish")
    expect(page.locator("#empty")).to_contain_text("You need permission")


def test_a_mapped_task_shows_its_own_run_in_airflows_theme(page, airflow, private_run):
    log_in(page, airflow, "owner", PASSWORDS["owner"])
    page.evaluate("localStorage.setItem('theme', 'dark')")
    page.goto(task_page(airflow, "private", RUN_ID, "publish", map_index=1))
    tab = open_training_tab(page)
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to step 101")
    expect(tab.locator("html")).to_have_class("dark")
    screenshot(page, "mapped-dark")


def test_clearing_a_failed_task_continues_its_curve(page, airflow):
    log_in(page, airflow, "owner", PASSWORDS["owner"])
    fail_clear_and_resume(page, airflow, "stand-in")
