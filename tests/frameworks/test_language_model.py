"""The example in dags/language_model_dag.py, as it is shipped."""

import pytest


@pytest.mark.timeout(2400)
def test_distilgpt2_is_killed_in_mid_pass_ends_with_the_same_bits_and_generates_text(airflow):
    runs = []
    for step in (0, 23):  # a pass has 13 steps
        runs.append(airflow.run("language_model", kill_a_worker_at_step=step))
        runs[-1].finish(timeout=1100)
    undisturbed, killed = runs

    assert [restart.cause for restart in killed.stored().journal.read().attempt.restarts] == ["crashed"]
    assert "The resume is exact" in killed.log()
    first, second = (run.stored("export").journal.read().kept()[-1].files["model.safetensors"] for run in runs)
    assert first == second
    assert killed.xcom()["metrics"] == undisturbed.xcom()["metrics"]
    assert killed.xcom("export")["metrics"]["text"].startswith("3 plus 4 makes ")
