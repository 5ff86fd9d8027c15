"""The examples on a real Ray and a real Airflow, driven through the browser. `make pictures` keeps the screenshots."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from airflow_provider_xtrain.cli.demo import example_dags
from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from tests.browser import journey
from tests.browser.auth import logged_in_as, login_settings
from tests.browser.journey import Training
from tests.support.browser import chart, log_in, screenshot

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    dags = shutil.copytree(example_dags(), home / "dags")
    shutil.copy(Path(__file__).with_name("endless_dag.py"), dags)
    with LocalRay(home / "ray", ["--num-cpus=4"]) as ray:
        connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
        env = {**login_settings(home), "AIRFLOW_CONN_XTRAIN_DEFAULT": json.dumps(connection), "DIGITS_RETRIES": "0"}
        with LocalAirflow(home, dags, env) as airflow:
            airflow.http.headers.update(logged_in_as(airflow, "owner"))
            yield airflow


def test_a_reader_compares_runs(page, airflow):
    journey.compare_runs(log_in(page, airflow, "reader"), airflow)


def test_clearing_the_failed_example_continues_its_curve(page, airflow):
    journey.fail_clear_and_resume(log_in(page, airflow, "editor"), airflow, learning_rate="2.05e-3")


def test_an_editor_stops_a_job_with_a_last_save_and_later_finishes_it_early(page, readers_page, airflow):
    journey.stop_resume_and_finish(log_in(page, airflow, "editor"), log_in(readers_page, airflow, "reader"), airflow)


def test_an_editor_rewinds_undoes_and_protects_and_a_reader_downloads(page, readers_page, airflow):
    journey.diverge_rewind_and_undo(log_in(page, airflow, "editor"), log_in(readers_page, airflow, "reader"), airflow)


def test_a_scripts_resume_is_marked_with_its_verdict(page, airflow):
    journey.resume_a_script(log_in(page, airflow, "reader"), airflow)


def test_a_sweep_plots_its_parameters(page, airflow):
    sweep = Training(airflow, "digits_tune", airflow.trigger("digits_tune", {"trials": 8}), "tune")
    sweep.wait_until("success", "train")
    log_in(page, airflow, "reader").evaluate("localStorage.setItem('theme', 'dark')")
    page.set_viewport_size({"width": 1500, "height": 1400})
    tab = sweep.open(page)
    expect(tab.get_by_role("img", name="loss against lr").locator(".dot")).to_have_count(8)
    expect(tab.locator("#config")).to_contain_text("search_space.lr")
    screenshot(page, "sweep")


def test_a_ray_program_shows_its_last_stage_and_lets_the_reader_pick_the_search(page, airflow):
    program = Training(airflow, "ray_program", airflow.trigger("ray_program"))
    program.wait_until("success")
    tab = program.open(log_in(page, airflow, "reader"))
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to epoch 8")
    expect(tab.locator("#trials")).to_be_hidden()
    tab.get_by_label("Stage 1: Tuner").check()
    expect(tab.locator("#trials tbody tr").first).to_contain_text("finished")
