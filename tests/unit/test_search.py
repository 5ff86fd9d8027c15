"""A sweep's arguments are checked when the DAG is parsed."""

import pytest

from airflow_provider_xtrain import XTuneOperator
from airflow_provider_xtrain.run.arguments.parsing import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.run.arguments.spec import Sweep
from airflow_provider_xtrain.run.decisions.decide import Try, decide
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Trial, TrialUpdate
from airflow_provider_xtrain.runtime.tune.callbacks import make_callbacks
from tests.support.runs import claim, new_run

SPACE = {"lr": {"loguniform": [1e-4, 1e-1]}}


def sweep_spec(arguments):
    return spec_of(check_arguments(with_defaults({"entrypoint": "a:b", **arguments})))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"search_space": {"lr": {"logunifrom": [1, 2]}}}, "Did you mean 'loguniform'"),
        ({"search_space": {"lr": {"loguniform": [0, 1]}}}, "low above zero"),
        ({"search_space": {"a": {"b": {"uniform": [2, 1]}}}}, r"\['a'\]\['b'\].*low below high"),
        ({"search_space": {"n": {"randint": [1.5, 4]}}}, "whole numbers"),
        ({"search_space": {"n": {"quniform": [1, 4]}}}, "low, high, step"),
        ({"search_space": {"n": {"choice": []}}}, "at least one value"),
        ({"search_space": {"n": {"grid": [1], "other": 2}}}, "beside other keys"),
        ({"search_space": {"lr": [0.1, 0.01]}}, "write {'grid'"),
        ({"search_space": {"grid": [0.1, 0.01]}}, "must name what varies"),
        ({"search_space": {"choice": 3}}, "must name what varies"),
        ({"search_space": {"lr": object()}}, "module:function"),
        ({"search_space": {name: {"grid": list(range(100))} for name in "abcdefgh"}}, "more than 10,000 trials"),
        ({"searcher": "optunna"}, "Did you mean 'optuna'"),
        ({"searcher": "optuna", "search_space": {"n": {"grid": [1, 2]}}}, "cannot search a 'grid'"),
        ({"scheduler": "asha", "metric": None}, "needs `metric`"),
        ({"scheduler": "pbt"}, "hyperparam_mutations"),
        ({"errored_trials": "ignore"}, "max_errored_trials above 0"),
        ({"num_samples": -1}, "time_budget"),
        ({"num_workers": 2, "resources_per_trial": {"GPU": 1}}, "resources_per_worker"),
        ({"datasets": {"train": "s3://b/p"}}, "Set num_workers"),
    ],
)
def test_a_malformed_sweep_fails_at_parse_time_with_the_fix(arguments, advice):
    with pytest.raises(InputError, match=advice):
        XTuneOperator(task_id="tune", entrypoint="a:b", **{"search_space": SPACE, "metric": "loss", **arguments})


def test_templates_wait_for_run_time():
    tune = XTuneOperator(
        task_id="tune", entrypoint="a:b", search_space="{{ params.space }}", num_samples="{{ params.n }}"
    )
    assert tune.num_samples == "{{ params.n }}"


@pytest.mark.parametrize("given", ["ASHA", {"name": "asha"}, {"asha": {}}, "Asha"])
def test_a_scheduler_has_several_spellings(given):
    assert sweep_spec({"scheduler": given, "metric": "loss"}).sweep.scheduler == {"name": "asha"}


def test_trials_are_the_nested_grid_times_the_samples():
    space = {"a": {"grid": [1, 2, 3]}, "b": {"c": {"grid": [1, 2, 3]}, "layers": [8, 8]}, **SPACE}
    assert sweep_spec({"search_space": space, "num_samples": 3}).sweep.trial_count() == 27


def test_every_distribution_and_named_scheduler_becomes_rays():
    from airflow_provider_xtrain.runtime.tune import search

    plain = {name: {name: [2, 8]} for name in ("uniform", "loguniform", "randint", "lograndint", "choice")}
    stepped = {name: {name: [2, 8, 2]} for name in ("quniform", "qloguniform", "qrandint", "qlograndint")}
    normal = {"randn": {"randn": [5, 0.01]}, "qrandn": {"qrandn": [4, 0.01, 2]}}
    space = search.make_space(sweep_spec({"search_space": plain | stepped | normal}).sweep)
    assert all(2 <= domain.sample() <= 8 for domain in space.values())

    with pytest.raises(InputError, match="Did you mean 'grace_period'"):
        search.make_scheduler(sweep_spec({"scheduler": {"name": "asha", "grace_peroid": 1}, "metric": "loss"}).sweep)


def test_correcting_a_misspelt_metric_starts_the_sweep_anew(tmp_path):
    run = new_run(tmp_path)
    claim(run, sweep_spec({"search_space": SPACE, "metric": "los"}))
    run.journal.append(lambda _: TrialUpdate(Trial("t", "running", {})))
    corrected = Try(sweep_spec({"search_space": SPACE, "metric": "loss"}), "new")
    assert decide(run.journal.state, "live", corrected).action == "refuse"

    record_outcome(run, 1, Outcome.of(InputError("'los' was never reported.")))
    assert decide(run.journal.state, "gone", corrected).action == "new_generation"


def test_callbacks_are_import_paths_with_options():
    given = ["loggers:Csv", {"name": "loggers.Board", "every": 2}]
    assert check_arguments({"callbacks": given})["callbacks"] == [
        {"name": "loggers:Csv"},
        {"name": "loggers:Board", "every": 2},
    ]
    with pytest.raises(InputError, match="takes import paths"):
        check_arguments({"callbacks": [object()]})


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ({"name": "ray.train:UserCallback"}, "goes in trainer_options"),
        ({"name": "ray.tune.logger:CSVLoggerCallback", "colour": 1}, "cannot be made with the options"),
    ],
)
def test_a_wrong_callback_is_bad_input(callback, message):
    with pytest.raises(InputError, match=message):
        make_callbacks(Sweep(callbacks=[callback]))
