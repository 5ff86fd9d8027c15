"""What follows a failure, and which node is to blame."""

import pytest

from airflow_provider_xtrain.run.decisions.failure_policy import nodes_to_avoid
from airflow_provider_xtrain.run.decisions.result import record_failure, record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.runtime.worker.placement import have_room
from tests.support.contracts import commit
from tests.support.runs import claim, new_run

PREEMPTED = Outcome("preempted", "its node was drained")


@pytest.fixture
def run(tmp_path):
    made = new_run(tmp_path)
    claim(made)
    return made


def restarts(run, max_failures=None):
    return record_failure(run, 1, PREEMPTED, max_failures).action == "restart"


def fault(cause, node, step, rank=1):
    return Outcome(cause, "it failed", rank=rank, step=step, node={"id": node, "host": node})


def left_out(run):
    return [entry["node"]["id"] for entry in run.journal.read().left_out_nodes]


def test_by_default_only_faults_with_no_commit_between_them_add_up(run):
    for step in range(1, 11):
        commit(run, 1, step)
        assert restarts(run)
    assert [restarts(run) for _ in range(3)] == [True, True, False]


def test_saving_the_same_steps_again_is_no_progress(run):
    assert [commit(run, 1, step) and restarts(run) for step in (3, 2, 3, 3)] == [True, True, True, False]


def test_the_default_restarts_end_however_the_steps_rise(run):
    assert [commit(run, 1, step) and restarts(run) for step in range(1, 52)][-2:] == [True, False]


def test_a_given_max_failures_counts_every_fault(run):
    assert [commit(run, 1, step) and restarts(run, max_failures=2) for step in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(
    ("faults", "blamed", "avoided"),
    [
        ([("gpu_fault", "a", 5)], "a", "a"),
        ([("crashed", "a", 5)], "", ""),
        ([("crashed", "a", 5), ("crashed", "a", 9)], "a", "a"),
        ([("stall", "a", 5), ("crashed", "a", 9)], "a", "a"),
        ([("user_error", "a", 5), ("out_of_memory", "a", 9), ("preempted", "a", 12)], "", ""),
        # One step, one node: only another node can tell.
        ([("crashed", "a", 5), ("crashed", "a", 5)], "", "a"),
        # It follows the step.
        ([("crashed", "a", 5), ("crashed", "a", 5), ("crashed", "b", 5, 0), ("crashed", "b", 5, 0)], "", ""),
        ([("stall", "a", 5), ("stall", "b", 5, 0), ("stall", "a", 9)], "", ""),
        ([("gpu_fault", "a", 5), ("gpu_fault", "b", 5, 0)], "a", ""),
        # It follows the rank.
        ([("crashed", "a", 5), ("crashed", "b", 9), ("crashed", "a", 14)], "", ""),
        ([("stall", "a", 5), ("stall", "a", 9), ("stall", "b", 14), ("stall", "b", 20)], "a", "a"),
        # An earlier fault of the rank excuses no later node.
        ([("crashed", "a", 5), ("crashed", "b", 9), ("crashed", "b", 14)], "b", "b"),
        ([("gpu_fault", "a", 5), ("gpu_fault", "b", 9, 3)], "ab", "ab"),
    ],
)
def test_which_nodes_are_left_out(run, faults, blamed, avoided):
    for arguments in faults:
        record_failure(run, 1, fault(*arguments), max_failures=-1)

    assert left_out(run) == list(blamed)
    assert nodes_to_avoid(run.journal.state) == set(avoided)


def test_two_trials_that_each_crash_once_blame_no_node(run):
    record_failure(run, 1, fault("crashed", "a", 3), None, "first")
    record_failure(run, 1, fault("crashed", "a", 7), None, "second")

    assert nodes_to_avoid(run.journal.read()) == set()


def test_faults_add_up_over_attempts_and_blame_a_node_also_when_no_restart_is_left(run):
    record_outcome(run, 1, fault("stall", "a", 5))
    claim(run)

    assert record_failure(run, 2, fault("stall", "a", 9), max_failures=0).action == "fail_try"
    assert left_out(run) == ["a"]


@pytest.mark.parametrize(("gpus", "fits"), [([4], True), ([2, 2], True), ([3, 1], False), ([], False)])
def test_whether_other_nodes_have_room(gpus, fits):
    assert have_room([{"Resources": {"GPU": count}} for count in gpus], [{"GPU": 2}] * 2) == fits
