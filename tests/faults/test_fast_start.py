"""Forked workers beside other jobs and in other environments, and Ray Train's own controller."""

import shutil
import zipfile

import psutil
import pytest

from tests.support.trainings import CODE, NO_TORCH, is_idle
from tests.support.waiting import wait_for


def server_of(event):
    return psutil.Process(event["pid"]).parent().parent()


def test_two_jobs_on_one_node_run_their_own_code_from_their_own_servers(training, tmp_path):
    changed = shutil.copytree(CODE, tmp_path / "changed")
    with (changed / "tracing.py").open("a") as file:
        file.write("BORN = -1\n")
    config = {"steps": 2, "wait_after": [1]}
    tasks = [training(trainer=NO_TORCH, config=config, code_dir=str(code)).start() for code in (CODE, changed)]
    waiting = [task.until(lambda task=task: task.trace.events("waiting"))[0] for task in tasks]
    servers = list(map(server_of, waiting))
    assert servers[0] != servers[1]
    assert [event["born"] == -1 for event in waiting] == [False, True]

    tasks[0].kill("driver")
    wait_for(lambda: not servers[0].is_running())
    servers[1].kill()
    tasks[1].trace.open(1)
    assert tasks[1].finish()["metrics"]["total"] == 3
    assert not tasks[1].state.attempt.restarts


def test_a_killed_train_controller_is_replaced_and_its_resources_are_freed(training, ray):
    task = training(trainer=NO_TORCH, resources_per_worker={"licence": 2}, config={"steps": 3, "wait_after": [1]})
    task.start().until(lambda: task.trace.events("waiting"))
    family = server_of(task.trace.events("waiting")[0]).children(recursive=True)
    (controller,) = (process for process in family if process.cmdline()[0].startswith("ray::TrainController"))
    controller.kill()
    task.until(lambda: task.state.attempt.restarts)
    task.trace.open(1)

    assert task.finish()["metrics"]["total"] == 6
    assert ["controller died" in restart.message for restart in task.state.attempt.restarts] == [True]
    wait_for(lambda: is_idle(ray))


def test_the_dashboard_lists_the_training_and_its_workers(training, ray):
    variables = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}
    task = training(trainer=NO_TORCH, runtime_env={"env_vars": variables}, config={"steps": 2, "wait_after": [1]})
    task.start().until(lambda: task.trace.events("waiting"))

    def listed():
        runs = ray.jobs._ask("GET", "/api/train/v2/runs/v1").json()["train_runs"]
        return next(train_run for train_run in runs if task.state.run_id[:8] in train_run["name"])

    task.until(lambda: listed()["status"] == "RUNNING")
    assert [worker["pid"] for worker in listed()["attempts"][0]["workers"]] == [task.trace.events("waiting")[0]["pid"]]
    task.trace.open(1)
    task.finish()
    wait_for(lambda: listed()["status"] == "FINISHED")


@pytest.mark.parametrize("tool", ["pip", "uv", "uv run"])
def test_workers_get_the_jobs_own_environment_and_are_forked_unless_uv_run_starts_them(
    training, cluster_python, tmp_path, tool
):
    wheel = tmp_path / "only_in_environment-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("only_in_environment.py", "")
        info = "only_in_environment-1.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: only-in-environment\nVersion: 1\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    offline = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    command = f"uv run --no-project --python {cluster_python} --with {wheel}"
    environment = {"py_executable": command} if tool == "uv run" else {tool: [str(wheel)]}
    task = training(
        entrypoint="starting:in_environment", trainer=NO_TORCH, runtime_env={**environment, "env_vars": offline}
    )
    task.succeed()

    (event,) = task.trace.events("process")
    assert ("/uv/" if tool == "uv run" else f"runtime_resources/{tool}") in event["found"]
    assert ("forkserver" in event["parent"]) == (tool != "uv run") == ("without the fork server" not in task.log)


def test_a_worker_that_cannot_be_forked_starts_cold_and_the_log_says_why_once(training, tmp_path):
    code = shutil.copytree(CODE, tmp_path / "code") / "sitecustomize.py"
    code.touch()
    task = training(trainer=NO_TORCH, num_workers=2, code_dir=str(code.parent), config={"steps": 1})
    task.succeed()

    assert task.log.count("without the fork server: a library imports sitecustomize, which is in code_dir") == 1


def test_restarted_workers_get_empty_folders(training):
    task = training(entrypoint="starting:needs_empty_folders", trainer=NO_TORCH)
    task.succeed()

    assert [restart.cause for restart in task.state.attempt.restarts] == ["crashed"]
