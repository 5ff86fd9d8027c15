"""Scripts that know nothing of Ray, on a real cluster and S3. tests/scripts has them on nodes that share no disk."""

import re

import pytest

from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.run.history.rows import read_lines, surviving
from tests.support.runs import stored_entries
from tests.support.script_kinds import FRAMEWORKS, KINDS, undisturbed_weights, weights_in
from tests.support.trainings import CODE

SCRIPTS = {"entrypoint": None, "code_dir": str(CODE / "scripts")}


def download(task, uri):
    folder = task.trace.folder / "download"
    CheckpointRef.find(uri, task.access).download_to_empty_folder(task.access, folder)
    return folder


def committed_steps(task):
    return sorted({entry["step"] for entry in stored_entries(task.run) if entry["kind"] == "checkpoint"})


def logged_steps(task):
    return [row.step for row in surviving(read_lines(task.run))[""] if "loss" in row.metrics]


@pytest.mark.parametrize("kind", ["one file", "pointer file", "several files", "new names", "renaming", *FRAMEWORKS])
def test_a_script_killed_in_a_save_ends_with_the_weights_of_an_undisturbed_run(training, tmp_path, kind):
    ranks = 2 if kind == "several files" else 1
    task = training(
        **SCRIPTS,
        **KINDS[kind],
        num_workers=ranks,
        runtime_env={"env_vars": {"KILL_AT": 9, "KILLED_FILE": str(tmp_path / "killed")}},
        metric_patterns={} if kind in FRAMEWORKS else {"loss": r"loss (\S+)"},
    )

    result = task.succeed()

    assert [restart.cause for restart in task.state.attempt.restarts] == ["crashed"]
    assert "verified the checkpoint of step 6" in task.log
    assert committed_steps(task) == [3, 6, 9, 12]
    assert sorted(set(logged_steps(task))) == list(range(1, 13))
    assert not re.search("Exception ignored|WARNING: the (script|trainer|ranks)", task.log)
    assert ("rank 0 was forked" in task.log) == (kind not in FRAMEWORKS)
    assert weights_in(download(task, result["artifacts"])) == undisturbed_weights(kind, ranks)
    best = task.state.checkpoint_at(result["best_checkpoint"].removeprefix(f"{task.run.uri}/"))
    assert best.step == (3 if kind in FRAMEWORKS else 12)
