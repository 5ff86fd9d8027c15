"""A node that fails whatever lands on it."""

from tests.support.hanging import hanging


def test_a_bad_node_is_used_while_there_is_no_other_and_left_out_once_there_is(training, ray):
    bad = ray.grow(BAD_GPU="1", NODE_NAME="bad")
    ray.grow(NODE_NAME="good")
    task = hanging(training(max_failures=1), "entrypoint", floor=600, steps=2)

    assert "uncorrectable ECC" in str(task.fail())
    assert "no room for the workers without" in task.log
    assert [entry["node"]["id"] for entry in task.state.left_out_nodes] == [bad]

    ray.grow(NODE_NAME="spare")
    task.succeed()

    assert {event["node"] for event in task.trace.events("start", attempt=2)} == {"good", "spare"}
    assert task.state.attempt.restarts == []


def test_trials_avoid_a_bad_node(sweep, ray):
    bad = ray.grow(BAD_GPU="1")
    ray.grow()
    task = sweep(entrypoint="ordinary:needs_a_good_gpu", search_space={"x": {"grid": [1, 2, 3, 4, 5, 6]}})

    assert task.succeed()["errored_trial_count"] == 0

    assert [entry["node"]["id"] for entry in task.state.left_out_nodes] == [bad]
    assert len(task.state.attempt.restarts) <= 3
