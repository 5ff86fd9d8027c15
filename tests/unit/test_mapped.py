"""A mapped task whose list shifts: on a clear, between two nights, and when old runs are deleted."""

from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG, task, task_group

from airflow_provider_xtrain import XTrainOperator
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from tests.unit.test_nightly import PREVIOUS, forget_in_claims, nights, prune  # noqa: F401
from tests.unit.test_operator import Instance


def environment(region):
    return {"env_vars": {"REGION": region}}


def over_runtime_env(regions, **arguments):
    XTrainOperator.partial(entrypoint="a:b", **arguments).expand(runtime_env=list(map(environment, regions)))


def over_config(regions, **arguments):
    XTrainOperator.partial(entrypoint="a:b", **arguments).expand(config=[{"region": region} for region in regions])


def over_keywords(regions, **arguments):
    items = [{"runtime_env": environment(region)} for region in regions]
    XTrainOperator.partial(entrypoint="a:b", **arguments).expand_kwargs(items)


def over_a_function(regions, **arguments):
    @task.xtrain(**arguments)
    def train(region):
        pass

    train.expand(region=regions)


def over_a_group(regions, **arguments):
    @task_group(prefix_group_id=False)
    def group(region):
        XTrainOperator(entrypoint="a:b", runtime_env=environment(region), **arguments)

    group.expand(region=regions)


EVERY_WAY = [over_runtime_env, over_config, over_keywords, over_a_function, over_a_group]


@pytest.fixture
def train(nights):  # noqa: F811
    def train_item(declare, night, regions, index, try_number=1, fails=False, **arguments):
        with DAG("dag") as dag:
            declare(regions, task_id="train", storage=str(nights.storage), deferrable=False, **arguments)
        declared = dag.task_dict["train"]
        ti = Instance(run_id=night, map_index=index, try_number=try_number, max_tries=try_number - 1, task=declared)
        context = {"ti": ti, "task": declared, "dag": dag, "dag_run": SimpleNamespace(conf={}), "params": {}}
        declared.render_template_fields(context)
        return nights.execute(context["task"], context, fails=fails)

    return train_item


def source_of(result):
    return Run(result["run_uri"], Access()).journal.read().spec.resume_from_checkpoint


@pytest.mark.parametrize("declare", EVERY_WAY)
def test_a_cleared_item_never_goes_on_from_the_checkpoint_of_another(train, declare):
    train(declare, "night", ["eu", "us"], 0, fails=True)
    with pytest.raises(AirflowFailException, match=r"(?i)other settings: .*region"):
        train(declare, "night", ["us"], 0, try_number=2)

    assert train(declare, "night", ["eu"], 0, try_number=3)["attempt_count"] == 2


def test_a_mapped_value_may_change_by_name_and_is_not_stored(train, tmp_path):
    train(over_runtime_env, "night", ["marker-1"], 0, fails=True)
    may_change = ["runtime_env.env_vars.REGION"]

    assert train(over_runtime_env, "night", ["marker-2"], 0, try_number=2, may_change=may_change)["attempt_count"] == 2
    assert not [path for path in tmp_path.rglob("*.json") if "marker-" in path.read_text()]


@pytest.mark.parametrize("declare", EVERY_WAY)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_previous_goes_by_what_was_mapped(train, tmp_path, declare, is_recorded):
    eu, us = (train(declare, "1", ["eu", "us"], index, **PREVIOUS) for index in range(2))
    if not is_recorded:
        forget_in_claims(tmp_path, "mapped")
    second = [train(declare, "2", ["us", "eu", "asia"], index, **PREVIOUS) for index in range(3)]

    assert list(map(source_of, second)) == [us["best_checkpoint"], eu["best_checkpoint"], None]


def test_a_run_that_did_not_record_what_was_mapped_resumes(train, tmp_path):
    train(over_runtime_env, "night", ["eu"], 0, fails=True)
    forget_in_claims(tmp_path, "mapped")

    assert train(over_runtime_env, "night", ["eu"], 0, try_number=2)["attempt_count"] == 2


def test_previous_tells_apart_the_generations_of_one_index(train):
    eu = train(over_config, "1", ["eu"], 0)
    train(over_config, "1", ["us"], 0, try_number=2)

    assert source_of(train(over_config, "2", ["eu"], 0, **PREVIOUS)) == eu["best_checkpoint"]


@pytest.mark.parametrize(("name", "is_unique"), [("{{ task.config.region[:2] }}", True), ("same", False)])
def test_an_item_whose_values_change_goes_by_its_name_if_that_is_unique(train, name, is_unique):
    _, us = (train(over_config, "1", ["eu-1", "us-1"], index, map_index_template=name) for index in range(2))
    second = train(over_config, "2", ["us-2"], 0, map_index_template=name, **PREVIOUS)

    assert source_of(second) == (us["best_checkpoint"] if is_unique else None)


@pytest.mark.parametrize("keep_runs", [1, None])
def test_deleting_old_runs_leaves_each_item_its_newest(train, tmp_path, keep_runs):
    for index in range(2):
        train(over_runtime_env, "1", ["eu", "us"], index)
    train(over_runtime_env, "2", ["us"], 0, keep_runs=keep_runs)
    if keep_runs is None:
        prune(tmp_path / "runs")

    left = sorted(path.parent.relative_to(tmp_path / "runs/dag").as_posix() for path in tmp_path.rglob("gen-1"))
    assert left == ["1/train/0", "2/train/0"]
