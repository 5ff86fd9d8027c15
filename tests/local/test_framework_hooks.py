"""Transformers and Lightning resume with no arguments. `make test-scripts` has the cases with several nodes."""

import pytest

from airflow_provider_xtrain.results import read_metrics
from tests.support.script_kinds import KINDS


@pytest.mark.parametrize(("framework", "save"), [("transformers", "out/checkpoint-6"), ("lightning", "out/last.ckpt")])
def test_a_trainer_that_is_killed_in_a_save_goes_on_from_the_save_before(task, monkeypatch, capfd, framework, save):
    monkeypatch.setenv("KILL_AT", "9")
    assert task.attempt(**KINDS[framework]).cause == "crashed"
    assert task.committed_steps() == [3, 6]
    task.lose_the_nodes()

    assert task.attempt(**KINDS[framework]) is None
    assert f"The trainer resumes from {save}." in capfd.readouterr().out
    assert task.committed_steps()[:4] == [3, 6, 9, 12]
    steps_with_a_loss = [row["step"] for row in read_metrics(task.run.uri) if "loss" in row]
    assert steps_with_a_loss == sorted(steps_with_a_loss)
    assert set(steps_with_a_loss) == set(range(1, 13))
