"""The operator with Airflow's real rendering, a fake Jobs API and a stand-in for the task instance."""

import io
import json
import subprocess
import sys
from contextlib import nullcontext
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import jinja2
import jsonschema
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, TaskDeferred
from airflow.sdk import DAG, BaseOperator

from airflow_provider_xtrain import XTrainOperator, XTrainRunSensor, deferring
from airflow_provider_xtrain.hooks import XTrainHook
from airflow_provider_xtrain.provider import get_provider_info
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import InputError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.sensors.conditions import find_in_run

PARAMS = {"lr": 0.001, "n": 2, "on": False, "code": "007", "layers": [1, 2], "nothing": None}


class Instance(SimpleNamespace):
    dag_id, run_id, task_id, map_index, try_number, max_tries = "dag", "manual:1", "train", -1, 1, 0

    def xcom_push(self, key, value):
        self.pushed = {**getattr(self, "pushed", {}), key: value}

    def xcom_pull(self, *_, **__):
        return None


def rendered(task):
    context = {"params": PARAMS, "ti": Instance(task=task, map_index=0), "task": task}
    context |= {"dag": task.dag, "dag_run": SimpleNamespace(conf={})}
    task.render_template_fields(context)
    return context["task"]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_templates_keep_their_types_and_text_stays_text(native, mapped):
    config = {name: f"{{{{ params.{name} }}}}" for name in PARAMS}
    text = {"literal": "007", "shell": "$HOME '; rm x\n", "file": "a.json"}
    arguments = {
        "task_id": "train",
        "params": PARAMS,
        "config": {**config, **text, "name": "run-{{ params.n }}"},
        "num_workers": "{{ (1, params.n) }}",
        "use_gpu": " {{ params.on }}",
    }
    with DAG("dag", render_template_as_native_obj=native):
        if mapped:
            task = XTrainOperator.partial(**arguments).expand(entrypoint=["a:b"])
        else:
            task = XTrainOperator(**arguments, entrypoint="a:b")
    clean = rendered(task)._arguments()
    assert json.dumps(clean["config"]) == json.dumps({**PARAMS, **text, "name": "run-2"})
    assert (clean["num_workers"], clean["use_gpu"]) == ([1, 2], False)


def test_values_expanded_from_upstream_are_data_and_not_templates():
    task, value = XTrainOperator(task_id="train", entrypoint="a:b"), "{{ params.n }}"
    assert task.render_template(value, {"params": PARAMS}, seen_oids={id(value)}) == value


def test_a_misspelt_template_fails():
    with DAG("dag"):
        task = XTrainOperator(task_id="train", entrypoint="a:b", config={"lr": "{{ params.rl }}"})
    with pytest.raises(jinja2.UndefinedError):
        rendered(task)


@pytest.mark.parametrize("how", ["output", "nested", "template", "partial"])
def test_an_upstream_none_fails_the_task(how):
    with DAG("dag"):
        output = BaseOperator(task_id="upstream").output
        given = {"nested": {"config": {"lr": output}}, "template": {"config": "{{ ti.xcom_pull('upstream') }}"}}
        arguments = given.get(how, {"resume_from_checkpoint": output})
        if how == "partial":
            task = XTrainOperator.partial(task_id="train", **arguments).expand(entrypoint=["a:b"])
        else:
            task = XTrainOperator(task_id="train", entrypoint="a:b", **arguments)
    with pytest.raises(AirflowFailException, match="is None"):
        rendered(task).execute({"ti": Instance()})


def test_a_bad_argument_fails_when_the_dag_is_parsed():
    with pytest.raises(InputError, match="Task 'train': num_workers"):
        XTrainOperator(task_id="train", entrypoint="a:b", num_workers=0)


def finish(job):
    run = Run(job["metadata"]["xtrain_run_uri"], Access())
    run.journal.append_as(run.journal.read().attempt.number, lambda _: Finished({"checkpoint": "c"}))


def defer(task, ti):
    with pytest.raises(TaskDeferred) as deferred:
        task.execute({"ti": ti})
    return deferred.value


def test_a_retry_returns_the_result_and_a_clear_trains_again(ray, operator):
    ray.on_submit = finish
    tries = [Instance(), Instance(try_number=2), Instance(try_number=3, max_tries=2)]
    results = [operator(deferrable=False).execute({"ti": ti}) for ti in tries]
    assert [Path(result["run_uri"]).name for result in results] == ["gen-1", "gen-1", "gen-2"]
    assert results[0]["checkpoint"] == f"{results[0]['run_uri']}/c"
    assert len(ray.jobs) == 2


def test_a_job_that_succeeds_without_a_result_is_not_green(ray, operator):
    ray.first_status = "SUCCEEDED"
    with pytest.raises(XTrainError, match="did not finish"):
        operator(deferrable=False).execute({"ti": Instance()})


def test_a_deferred_try_gets_its_result_and_leaves_no_secret(ray, operator, tmp_path):
    task = operator(runtime_env={"env_vars": {"KEY": "marker-secret"}})
    ti = Instance()
    deferred = defer(task, ti)
    finish(*ray.jobs.values())
    result = operator().execute_complete({"ti": ti}, {"handover": deferred.trigger.serialize()[1]})
    stored = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert result["attempt_count"] == 1
    assert "marker-secret" not in json.dumps([deferred.trigger.serialize(), deferred.kwargs, ti.pushed, result, stored])


def test_a_try_that_attached_to_a_stopping_job_starts_another_without_failing(ray, operator):
    defer(operator(), Instance())
    task = operator()
    ti = Instance(try_number=2, max_tries=1)
    attached = defer(task, ti)
    (job,) = ray.jobs.values()
    record_outcome(Run(job["metadata"]["xtrain_run_uri"], Access()), 1, Outcome("stopped", "released", watcher=1))
    job["status"], ray.on_submit = "FAILED", finish

    result = operator(deferrable=False).execute_complete({"ti": ti}, {"handover": attached.trigger.serialize()[1]})
    assert result["attempt_count"] == 2


def test_a_wrong_token_spends_no_retries(ray, operator):
    ray.token = "another"
    with pytest.raises(AirflowFailException, match="token is wrong"):
        operator().execute({"ti": Instance()})


def test_a_wrong_warm_start_does_not_become_part_of_the_run(ray, operator, tmp_path):
    with pytest.raises(AirflowFailException, match="no checkpoint at"):
        operator(resume_from_checkpoint=str(tmp_path / "absent")).execute({"ti": Instance()})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("state", "retries", "released"),
    [
        ("running", 1, False),
        ("running", 0, True),
        ("failed", 1, True),
        (None, 1, True),
        ("unknown", 1, True),
        ("no answer", 0, False),
    ],
)
def test_sigterm_lets_go_of_the_job_unless_a_retry_follows_an_eviction(
    ray, operator, tmp_path, monkeypatch, state, retries, released
):
    task = operator(deferrable=False, retries=retries)
    ti, states = Instance(max_tries=retries), {} if state == "unknown" else {Instance.run_id: {"train": state}}
    monkeypatch.setattr(
        "airflow.sdk.execution_time.task_runner.RuntimeTaskInstance.get_task_states",
        Mock(return_value=states, side_effect=TimeoutError if state == "no answer" else None),
    )
    monkeypatch.setattr("airflow_provider_xtrain.launch.watcher.time.sleep", lambda s: s and task.on_kill())
    with pytest.raises(SystemExit):
        task.execute({"ti": ti})
    lease = max(tmp_path.rglob("watchers/*.json"))
    assert (json.loads(lease.read_text())["released"], len(ray.live())) == (released, 1)


def test_the_provider_info_fits_airflows_schema():
    schema = json.loads(files("airflow").joinpath("provider_info.schema.json").read_text())
    assert not list(jsonschema.Draft7Validator(schema).iter_errors(get_provider_info()))


def test_airflow_discovers_the_connection_form_and_the_options():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()
    assert set(dict(manager.provider_configs)["airflow-provider-xtrain"]["xtrain"]["options"]) >= {"storage"}
    assert "extra__xtrain__ca_bundle" in manager.connection_form_widgets
    assert manager.field_behaviours["xtrain"]["relabeling"]["password"] == "Token"


def test_parsing_a_dag_loads_nothing_heavy():
    code = """
import sys
from airflow.sdk import BaseOperator, BaseOperatorLink, XComArg
sys.modules.pop("httpx", None)  # Airflow loads it for itself
from airflow_provider_xtrain import XTrainOperator
print(sorted({"ray", "torch", "pyarrow", "boto3", "httpx"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"


def test_a_dag_run_triggered_again_trains_again_whatever_its_try_number(ray, operator):
    ray.on_submit = finish
    tries = [(Instance(), "monday"), (Instance(try_number=2), "tuesday")]
    contexts = [{"ti": ti, "dag_run": SimpleNamespace(run_after=when)} for ti, when in tries]
    results = [operator(deferrable=False).execute(context) for context in contexts]
    assert [Path(result["run_uri"]).name for result in results] == ["gen-1", "gen-2"]


def test_a_none_among_expanded_upstream_values_fails_that_task():
    with DAG("dag"):
        upstream = BaseOperator(task_id="upstream").output
        mapped = XTrainOperator.partial(task_id="train", entrypoint="a:b").expand(resume_from_checkpoint=upstream)
    with pytest.raises(AirflowFailException, match=r"resume_from_checkpoint.* is None"):
        mapped.unmap({"resume_from_checkpoint": None}).execute({"ti": Instance()})


def test_a_refused_change_leaves_the_running_job_and_its_sensors_alone(ray, operator, tmp_path):
    task = operator(config={"lr": 1})
    ti = Instance()
    defer(task, ti)
    run = Run(ti.pushed["xtrain_run"]["run_uri"], Access())
    write_heartbeat(run.store, 1, 0, 0)
    with pytest.raises(AirflowFailException, match="other settings"):
        operator(config={"lr": 2}).execute({"ti": Instance(try_number=2)})

    assert [json.loads(path.read_text())["released"] for path in tmp_path.rglob("watchers/*.json")] == [False]
    assert run.journal.read().gave_up is None
    assert find_in_run(run, None, "failed") is None


@pytest.mark.parametrize("given", [{}, {"ray_conn_id": "other"}, {"address": True}, {"aws_conn_id": "s3"}])
def test_a_connection_that_cannot_be_found_costs_a_try_and_never_the_job(ray, operator, monkeypatch, given):
    task = operator()
    ti = Instance(max_tries=5)
    defer(task, ti)
    if "aws_conn_id" not in given:
        monkeypatch.delenv("AIRFLOW_CONN_XTRAIN_DEFAULT")
    with pytest.raises(XTrainError, match="secrets back end is down"):
        operator(**{"ray_address": ray.address} if "address" in given else given).execute(
            {"ti": Instance(try_number=2, max_tries=5)}
        )

    assert Run(ti.pushed["xtrain_run"]["run_uri"], Access()).journal.read().is_live(1)
    assert len(ray.live()) == 1


def test_an_xcom_for_the_ui_that_cannot_be_stored_costs_no_training(ray, operator):
    ray.on_submit = finish
    assert (
        operator(deferrable=False).execute({"ti": Instance(xcom_push=Mock(side_effect=OSError))})["attempt_count"] == 1
    )


@pytest.mark.parametrize(
    ("extra", "authorization"),
    [({"use_ray_auth_header": True}, None), ({"proxy_authorization": "Basic abc"}, "Basic abc")],
)
def test_a_proxy_can_have_the_authorization_header(ray, monkeypatch, extra, authorization):
    connection = {"conn_type": "xtrain", "host": ray.address, "password": "token", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_PROXIED", json.dumps(connection))
    seen = []
    ray.answer = lambda exchange: (seen.append(exchange.headers), exchange.reply(200, b'{"ray_version": "2.61.0"}'))
    XTrainHook("proxied").get_conn().version()
    assert (seen[0]["X-Ray-Authorization"], seen[0]["Authorization"]) == ("Bearer token", authorization)


@pytest.mark.parametrize("native_in", ["dag", "task", "neither"])
@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ params.n }}.{{ params.n * 5 }}", "2.10"),
        ("{{ params.n }}e3", "2e3"),
        ("20260105_{{ params.n }}", "20260105_2"),
        ("{{ params.n }},10", "2,10"),
        ("[{{ params.n }}, 3]", "[2, 3]"),
        ("{% if params.n %}1.10{% endif %}", "1.10"),
        ("{% set version %}{{ params.n }}.10{% endset %}v{{ version }}", "v2.10"),
    ],
)
def test_joined_templates_stay_text_where_airflow_renders_native_objects(native_in, template, text):
    with DAG("dag", render_template_as_native_obj=native_in == "dag"):
        script = XTrainOperator(task_id="script", script="a.py", args=[template], params=PARAMS)
        function = XTrainOperator(task_id="function", entrypoint="a:b", config={"name": template}, params=PARAMS)
    if native_in == "task":
        script.render_template_as_native_obj = function.render_template_as_native_obj = True

    assert rendered(script)._arguments()["args"] == [text]
    assert rendered(function)._arguments()["config"] == {"name": text}


def test_a_native_template_that_gives_one_value_keeps_its_type():
    with DAG("dag", render_template_as_native_obj=True):
        config = {"layers": "{% if params.n %}{{ params.layers }}{% endif %}"}
        task = XTrainOperator(task_id="train", entrypoint="a:b", config=config)
        misspelt = XTrainOperator(task_id="other", entrypoint="a:b", config={"lr": "{{ params.rl }}"})

    assert rendered(task)._arguments()["config"] == {"layers": [1, 2]}
    with pytest.raises(jinja2.UndefinedError):
        rendered(misspelt)


@pytest.mark.parametrize(
    ("variable", "given", "defers"),
    [(None, None, True), ("False", None, False), ("True", None, True), ("False", True, True), ("True", False, False)],
)
def test_default_deferrable_is_obeyed_where_it_is_set(ray, operator, monkeypatch, variable, given, defers):
    if variable:
        monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", variable)
    ray.on_submit = finish
    task = operator(deferrable=given)

    with pytest.raises(TaskDeferred) if defers else nullcontext():
        task.execute({"ti": Instance()})
    assert XTrainRunSensor(task_id="wait", run_uri="/run").deferrable == (variable == "True")


@pytest.mark.parametrize("is_generated", [True, False])
def test_a_false_default_deferrable_counts_unless_airflow_generated_the_file(monkeypatch, is_generated):
    from airflow.configuration import conf as airflow_conf

    file = io.StringIO("[operators]\ndefault_deferrable = False\n")
    if is_generated:
        airflow_conf.write(file, section="operators", only_defaults=True, show_values=True, include_providers=False)
    conf = type(deferring.conf)()
    conf.read_string(file.getvalue())
    monkeypatch.setattr(deferring, "conf", conf)

    assert "default_deferrable = false" in file.getvalue().lower()
    assert XTrainOperator(task_id="train", entrypoint="a:b").deferrable == is_generated
