"""Under every searcher, a search space of any shape is drawn or refused at once."""

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.tune.search.variant_generator import generate_variants
from ray.tune.utils.util import merge_dicts

from airflow_provider_xtrain.run.arguments.parsing import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.run.arguments.search_checks import as_distribution
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.entries import Trial, TrialUpdate
from airflow_provider_xtrain.runtime.tune import search
from airflow_provider_xtrain.runtime.tune.results import write_table
from tests.support.runs import claim, new_run

LEAVES = st.sampled_from([0, 0.5, "adam", {"uniform": [0.1, 0.4]}, {"randint": [1, 5]}, {"qloguniform": [2, 8, 2]}])
NODES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.fixed_dictionaries({"a": inner, "b": inner}),
        st.lists(inner, min_size=1, max_size=2),
        *(st.fixed_dictionaries({kind: st.lists(inner, min_size=1, max_size=2)}) for kind in ("choice", "grid")),
    ),
    max_leaves=5,
)


def spec_with(**arguments):
    return spec_of(check_arguments(with_defaults({"entrypoint": "a:b", "metric": "loss", **arguments})))


def could_be_drawn(value, node):
    found = as_distribution(node)
    if found:
        if found[0] in ("choice", "grid"):
            return any(could_be_drawn(value, option) for option in found[1])
        return isinstance(value, (int, float)) and found[1][0] <= value <= found[1][1]
    if isinstance(node, dict):
        return (
            isinstance(value, dict)
            and value.keys() == node.keys()
            and all(could_be_drawn(value[key], node[key]) for key in node)
        )
    if isinstance(node, list):
        return isinstance(value, list) and len(value) == len(node) and all(map(could_be_drawn, value, node))
    return value == node


@pytest.mark.parametrize("searcher", ["random", "optuna"])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(node=NODES)
def test_a_space_is_drawn_or_refused(searcher, node):
    plain = {"x": node, "y": {"uniform": [0, 1]}}
    try:
        sweep = spec_with(search_space=plain, searcher=searcher).sweep
    except InputError:
        assert searcher == "optuna"
        return
    space = search.make_space(sweep)
    if searcher == "random":
        configs = [variant["config"] for _, variant in generate_variants({"config": space})]
        assert sweep.trial_count() in (None, len(configs))
    else:
        optuna = search.make_searcher(sweep)
        optuna.set_search_properties("loss", "min", space)
        configs = [merge_dicts(space, optuna.suggest("trial"))]
    assert all(could_be_drawn(config, plain) for config in configs), configs


def test_a_distribution_that_a_searcher_left_undrawn_is_refused():
    with pytest.raises(InputError, match="undrawn"):
        search.check_drawn({"layers": [search.make_space(spec_with(search_space={"x": {"uniform": [0, 1]}}).sweep)]})


def test_grids_inside_a_grids_values_are_counted():
    inner = {name: {"grid": list(range(100))} for name in "abcd"}
    with pytest.raises(InputError, match="more than 10,000 trials"):
        spec_with(search_space={"x": {"grid": [inner, inner]}})


def test_pbts_start_values_take_their_mutations_type_and_an_unused_one_is_named(capsys):
    mutations = {"decay": {"uniform": [0, 0.1]}, "width": {"randint": [1, 9]}, "lr": {"loguniform": [0.01, 0.1]}}
    scheduler = {"name": "pbt", "hyperparam_mutations": mutations}
    spec = spec_with(search_space={"decay": {"grid": [0, 1]}, "width": 4.0}, scheduler=scheduler, config={"lr": 0.05})
    space = search.make_space(spec.sweep)
    search.warn_of_ignored_config(spec, space)

    assert repr(space) == repr({"decay": {"grid_search": [0.0, 1.0]}, "width": 4})
    assert "first 'lr' from hyperparam_mutations" in capsys.readouterr().out


def test_a_metric_named_like_a_column_of_the_table_is_kept(tmp_path):
    run = new_run(tmp_path)
    spec = spec_with(num_samples=1)
    claim(run, spec)
    run.journal.append(lambda _: TrialUpdate(Trial("t", "finished", {}, {"error": 0.25, "status": "warm"})))
    (row,) = pyarrow.parquet.read_table(run.uri_of(write_table(run, 1, spec))).to_pylist()

    assert (row["status"], row["metrics/status"], row["metrics/error"]) == ("finished", "warm", 0.25)
