"""Which jobs the listener releases when a DAG run ends."""

from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.ui import plugin, releasing
from airflow_provider_xtrain.ui.locate import Identity, Task
from tests.support.runs import claim, new_run


@pytest.mark.parametrize(
    ("hook", "reason", "state", "releases"),
    [
        ("on_dag_run_failed", "timed_out", "skipped", 1),
        ("on_dag_run_failed", "", "up_for_retry", 1),
        ("on_dag_run_success", "", "skipped", 1),
        ("on_dag_run_failed", "", "failed", 0),
        ("on_dag_run_failed", "task_failure", "failed", 0),
    ],
)
def test_a_job_is_released_if_the_end_of_the_dag_run_cuts_its_task_short(
    tmp_path, monkeypatch, hook, reason, state, releases
):
    identity = Identity("dag", "run", "train")
    run = new_run(task_uri(str(tmp_path), **vars(identity)))
    claim(run)
    monkeypatch.setattr(plugin, "_BACKGROUND", SimpleNamespace(submit=lambda work: work()))
    monkeypatch.setattr(releasing, "trainings_of", lambda *_: [identity])
    monkeypatch.setattr(releasing, "read_task", lambda **_: Task(identity, state, {"run_uri": run.uri}))

    getattr(plugin.ReleaseListener(), hook)(identity, reason)
    assert run.journal.read().attempt.releases == releases
