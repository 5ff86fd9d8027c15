"""Every private name of Ray that we use is listed, and a Ray that lacks one is refused."""

import ast
from pathlib import Path

import pytest
from ray import tune

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.runtime.ray_compat import names

TABLES = names.CORE | names.TRAIN | names.TUNE
OURS = """
    _has_new_results _hiding_error_from_optuna _hold_what_pbt_may_copy _add_restored _old_actors
    _renew_waiting_requests _requested_selectors
    _is_ending _register _saved_at _saved_tags _saving_took _snapshot _trial_has_stopped
    _wait_for_old_actor _watcher _own_selector _replaces_rays _scaling_config _select_nodes
"""
"""The attributes that our subclasses add."""


def private_names(files):
    used = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            used.update(member.name for member in node.body if isinstance(member, ast.FunctionDef))
        elif isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("ray"):
            used.update(alias.name for alias in node.names)
    return {name for name in used if name.startswith("_") and not name.startswith("__")} - {"_private"}


def test_every_private_name_in_use_is_checked_at_start_up():
    private = private_names(Path(names.__file__).parent.glob("*.py"))

    assert len(private) > 30
    assert private - set(" ".join(TABLES.values()).split()) == set(OURS.split())


def test_our_trainable_uses_no_private_name_of_its_base_class():
    """The lint rule cannot see those, as they are attributes of `self`."""
    trial = Path(names.__file__).parents[1] / "tune/trial.py"
    assert private_names([trial]) & {*dir(tune.Trainable), *tune.Trainable.__init__.__code__.co_names} == set()


def test_this_ray_has_them_all():
    assert names.require(TABLES) is None


@pytest.mark.parametrize(
    ("path", "name"),
    [("ray.tune:Trainable", "_renamed"), ("ray.tune:Renamed", "_storage"), ("ray.tune.renamed", "anything")],
)
def test_a_missing_module_class_or_attribute_is_named_with_the_tested_range(path, name):
    with pytest.raises(InputError, match=r"(?i)renamed.*Use Ray 2\.58 to 2\.61"):
        names.require({path: name})
