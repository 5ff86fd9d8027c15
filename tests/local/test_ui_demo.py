"""The demo, with a plain process in place of Ray's and no Airflow."""

import sys
from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.cli.demo import FURTHER_EXAMPLES, Demo, example_dags
from airflow_provider_xtrain.launch.clusters.processes import Service
from airflow_provider_xtrain.run.errors import XTrainError


@pytest.mark.parametrize(("part", "dag_run_state"), [(Demo.train, "running"), (Demo.stay_up, "success")])
def test_the_demo_ends_and_says_why_when_its_ray_has_died(tmp_path, part, dag_run_state):
    head = Service([sys.executable, "-c", "print('Address already in use')"], {}, tmp_path / "ray.log")
    ray = SimpleNamespace(nodes=[head], address="", token="")
    airflow = SimpleNamespace(url="", trigger=lambda *_: "run", api=lambda *_: {"state": dag_run_state})

    with pytest.raises(XTrainError, match=r"(?s)Ray has died.*Address already in use"):
        part(Demo(airflow, ray, str(tmp_path)))


def test_the_examples_take_their_params_and_show_each_way_in():
    from airflow.dag_processing.dagbag import DagBag

    dags = DagBag(example_dags()).dags
    ways_in = set()
    for _, dag_id, params in FURTHER_EXAMPLES:
        for name, value in params.items():
            assert dags[dag_id].params.get_param(name).resolve(value) == value
        task = dags[dag_id].get_task("train")
        ways_in |= {way for way in ("entrypoint", "script", "ray_script") if getattr(task, way)}
    assert ways_in == {"entrypoint", "script", "ray_script"}
