"""Forked workers on real Ray. tests/local has the fork server alone, and tests/faults the slower cases."""

import psutil
import pytest

from tests.support.waiting import wait_for


@pytest.mark.slow
def test_a_forked_worker_cannot_be_told_from_a_cold_one_and_nothing_outlives_its_job(training):
    def run(switch):
        task = training(
            entrypoint="starting:describe",
            num_workers=2,
            use_gpu=True,
            resources_per_worker={"CPU": 2, "GPU": 1},
            runtime_env={"env_vars": {"XTRAIN_FAST_START": switch, "GREETING": "a $ b"}},
            trainer_options={"backend": "gloo"},
            config={"how": ["fork", "spawn"]},
        )
        task.succeed()
        assert [task.log.count(line) for line in ("to stdout", "to stderr", "from C")] == [2, 2, 2]
        assert "without the fork server" not in task.log
        return task.trace.events("process")

    cold, forked = run("0"), run("1")

    assert ["forkserver" in process["parent"] for process in (*cold, *forked)] == [False, False, True, True]
    assert forked[0]["same"] == forked[1]["same"] == cold[0]["same"]
    assert forked[0]["same"]["threads"] == [2, 2]
    assert not forked[0]["same"]["cuda"]
    assert not set(forked[0]["draws"]) & set(forked[1]["draws"])
    assert forked[0]["variables"].keys() == cold[0]["variables"].keys()
    assert forked[0]["variables"]["GREETING"] == "a $ b"
    wait_for(lambda: not any(psutil.pid_exists(process[key]) for process in forked for key in ("pid", "server")))
