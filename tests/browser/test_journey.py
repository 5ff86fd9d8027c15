"""The example, on a real Ray and a real Airflow, driven only through the browser."""

import json

from airflow_provider_xtrain.cli.demo import example_dags
from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from tests.browser.journey import fail_clear_and_resume


def test_clearing_the_failed_example_continues_its_curve(page, tmp_path):
    with LocalRay(tmp_path / "ray", ["--num-cpus=4"]) as ray:
        connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
        env = {
            "AIRFLOW_CONN_XTRAIN_DEFAULT": json.dumps(connection),
            "AIRFLOW__XTRAIN__STORAGE": str(tmp_path / "runs"),
            "DIGITS_RETRIES": "0",
        }
        with LocalAirflow(tmp_path / "airflow", example_dags(), env) as airflow:
            fail_clear_and_resume(page, airflow, "digits", learning_rate="3e-3")
