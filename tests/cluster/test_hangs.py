"""Hangs and stragglers, on a real cluster, with the default `stall_timeout`."""

import json

import pytest

from airflow_provider_xtrain.run.history.chunks import Chunks
from tests.support.hanging import hanging


@pytest.mark.parametrize(
    "way_in", ["entrypoint", *(pytest.param(name, marks=pytest.mark.slow) for name in ("script", "ray_script"))]
)
def test_a_hung_rank_is_named_and_restarted_and_a_rank_that_works_alone_is_not(training, way_in):
    task = hanging(training(), way_in, steps=4, hang_at=3, work_at=4, work_seconds=12)

    task.succeed()

    (restart,) = task.state.attempt.restarts
    assert (restart.cause, restart.rank) == ("stall", 1)
    assert restart.node["host"] in restart.message
    assert 'File "hanging.py", line 23 in load_batch' in restart.message
    assert task.log.index("--- Rank 1") < task.log.index("--- Rank 0")
    assert task.state.left_out_nodes == []


@pytest.mark.slow
def test_a_collective_that_times_out_names_the_rank_that_did_not_enter_it(training):
    task = hanging(training(), "entrypoint", floor=600, steps=3, hang_at=2, collective_timeout=12)

    task.succeed()

    (restart,) = task.state.attempt.restarts
    assert (restart.cause, restart.rank) == ("collective", 1)
    assert "in load_batch" in restart.message


@pytest.mark.slow
def test_a_script_that_only_steps_is_left_alone_and_its_straggler_is_named(training):
    task = hanging(training(stall_timeout=10), "script", steps=1, batches=300, pause=0.02, slow=True)

    task.succeed()

    (straggler,) = task.state.stragglers
    assert straggler["rank"] == 1
    assert straggler["share"] > 0.4
    assert "is a straggler" in task.log
    assert task.state.attempt.restarts == []
    lines = [json.loads(line) for data in Chunks(task.run.store, 1, "metrics").read_all() for line in data.splitlines()]
    system = [line["system"] for line in lines if "system" in line]
    assert system[-1]["learning_rate"] == 0.5
    assert max(metrics["steps_per_second"] for metrics in system) > 0
