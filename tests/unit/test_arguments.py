"""The operators' signatures agree with the declarations in run/arguments/spec.py."""

import inspect
from dataclasses import dataclass, fields

import pytest

from airflow_provider_xtrain import XTuneOperator
from airflow_provider_xtrain.launch.request import JobRequest
from airflow_provider_xtrain.operators.base import TrainingOperator
from airflow_provider_xtrain.run.arguments.parsing import COMMON_ARGUMENTS, SWEEP_ARGUMENTS, with_defaults
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep, TaskOptions


@pytest.mark.parametrize(("kind", "declared"), [(TrainingOperator, COMMON_ARGUMENTS), (XTuneOperator, SWEEP_ARGUMENTS)])
def test_a_signature_has_the_declared_names_and_defaults(kind, declared):
    parameters = inspect.signature(kind.__init__).parameters
    assert set(parameters) - {"self", "kwargs", "multiple_outputs"} == set(declared)

    defaults = with_defaults({"num_samples": 1, "entrypoint": "a:b"})
    for name in set(declared) - {"entrypoint"}:
        check = declared[name].check
        assert check(parameters[name].default, name) == check(defaults[name], name), name


def test_templates_may_use_the_rendered_storage():
    order = TrainingOperator.template_fields
    assert order.index("storage") < min(order.index("resume_from_checkpoint"), order.index("datasets"))


def test_every_field_is_declared_with_a_check():
    names = {field.name for kind in (Spec, Sweep, TaskOptions) for field in fields(kind)}
    assert names - {*COMMON_ARGUMENTS, *SWEEP_ARGUMENTS} == {
        "sweep",
        "from_previous",
        "retention_metric",
        "retention_mode",
    }


def test_a_new_argument_changes_the_fingerprint_only_when_it_is_used():
    @dataclass(frozen=True)
    class Later(Spec):
        stop_timeout: float = 25

    released = JobRequest(Spec("a:b")).fingerprint
    assert JobRequest(Later("a:b")).fingerprint == released
    assert JobRequest(Later("a:b", stop_timeout=60)).fingerprint != released
