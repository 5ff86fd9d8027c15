"""Ordinary code and data, and the faults of a real week, on real Ray and S3."""

import io

import pyarrow
import pyarrow.parquet
import pytest

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.leases.heartbeat import read_heartbeat
from tests.support.proxy import Proxy
from tests.support.trainings import NO_TORCH
from tests.support.waiting import wait_for


def parquet(**columns):
    table = pyarrow.table(columns)
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue()


@pytest.mark.parametrize("options", [{}, {"columns": ["id", "extra", "city"]}])
def test_odd_keys_and_a_column_of_later_files_arrive(training, s3, s3_uri, options):
    store = s3.access().open(s3_uri)
    for number in range(30):
        columns = {"id": [number], **({"extra": [1.0]} if number >= 25 else {})}
        store.write(f"data/city=New York/hour=00%3A00/part {number:02d}.parquet", parquet(**columns))
    datasets = {"rows": {"uri": f"{s3_uri}/data", **options}}
    task = training(entrypoint="counting:read_data", trainer=NO_TORCH, datasets=datasets)
    task.succeed()

    (rows,) = [event["rows"] for event in task.trace.events("rows")]
    assert {row["id"]: row["extra"] for row in rows} == {number: 1.0 if number >= 25 else None for number in range(30)}
    assert {row["city"] for row in rows} == {"New York"}


def test_collective_errors_are_restarted_for_as_long_as_commits_come_between(training):
    task = training(trainer=NO_TORCH, config={"steps": 5, "lose_a_peer_after": [1, 2, 3, 4]})

    assert task.succeed()["attempt_count"] == 1
    assert [restart.cause for restart in task.state.attempt.restarts] == ["collective"] * 4
    assert "(a fault of the infrastructure)" in task.log


def test_a_callback_gets_the_users_own_exception(training):
    options = {"callbacks": ["counting:ExceptionRecorder"]}
    task = training(trainer=NO_TORCH, trainer_options=options, config={"steps": 2, "run_out_of_memory_after": [1]})
    task.fail()

    assert "callback: ['MemoryError']" in task.log


def test_code_that_needs_a_gpu_to_be_imported_trains(training):
    task = training(entrypoint="needs_a_gpu:train", trainer=NO_TORCH, use_gpu=True, entrypoint_resources={"licence": 1})

    assert task.succeed()["metrics"] == {"loss": 1}


def test_a_file_that_hides_a_standard_module_is_named(training, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "tokenize.py").write_text("def words(text): return text.split()")
    (code / "train.py").write_text("def train(config): ...")

    assert "Rename tokenize.py" in str(training(entrypoint="train:train", code_dir=str(code), trainer=NO_TORCH).fail())


def test_forwarded_keys_that_expire_are_named_and_a_retry_resumes(training, s3):
    task = training(trainer=NO_TORCH, config={"steps": 2, "wait_after": [1]})
    with Proxy(s3.endpoint) as proxy:
        task.variables = {"AWS_ENDPOINT_URL_S3": proxy.endpoint, "AWS_SESSION_TOKEN": "temporary"}
        task.start().until(lambda: task.trace.events("waiting"))
        proxy.fail("expired")
        error = task.finish()
        proxy.heal()
        task.trace.open(1)
        task.succeed()

    assert "Cause: credentials" in str(error)
    assert "have expired" in str(error)
    assert task.trace.steps() == [1, 2]


def test_a_denied_upload_fails_at_once_and_a_denied_log_costs_no_result(training, s3):
    task = training(trainer=NO_TORCH, config={"steps": 2})
    with Proxy(s3.endpoint) as proxy:
        task.variables = {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        proxy.fail("denied", method="PUT", path="/checkpoints/")
        error = task.fail()
        assert (type(error), "s3:PutObject" in str(error), task.state.attempt.restarts) == (InputError, True, [])

        proxy.heal()
        proxy.fail("denied", method="PUT", path="/log/")
        assert task.succeed()["metrics"]["step"] == 2
    assert "output could not be stored" in task.log


def test_the_heartbeat_says_what_a_job_waits_for(training):
    task = training(trainer=NO_TORCH, num_workers=3, use_gpu=True).start()
    beat = wait_for(lambda: (beat := read_heartbeat(task.run.store, 1)).get("phase") == "waiting" and beat, every=1)

    assert "Asked for 3 x (1 GPU)" in beat["phase_detail"]


def test_a_train_functions_metric_named_done_does_not_end_its_trial(sweep):
    task = sweep(
        entrypoint="ordinary:counts_samples_as_done", num_workers=1, trainer=NO_TORCH, search_space={"x": {"grid": [1]}}
    )

    assert task.succeed(metric="done", metric_mode="max")["metrics"]["done"] == 300


def test_however_a_tune_function_ends_the_cause_is_its_own(sweep):
    task = sweep(entrypoint="ordinary:exits", search_space={"x": {"grid": [0, 1, 2]}}, max_errored_trials=2)
    errors = {trial["params"]["x"]: trial["error"] for trial in task.succeed()["trials"]}

    assert errors == {0: None, 1: "SystemExit: 1", 2: "StopIteration: the loader ran out"}


def test_a_trainables_resource_bundles_are_kept_and_their_gpus_counted(sweep):
    task = sweep(entrypoint="ordinary:with_helpers")

    assert task.succeed()["gpu_hours"] > 0
    assert task.trace.events("bundles")[0]["bundles"] == [{"CPU": 1}, {"GPU": 1, "licence": 1}]


def test_a_trainables_resources_may_depend_on_its_drawn_values(sweep):
    space = {"gpus": {"grid": [0.5, 1]}}
    task = sweep(entrypoint="ordinary:with_drawn_gpus", config={"cpus": 1, "gpus": 2}, search_space=space)

    task.succeed()

    asked = [event["bundles"] for event in task.trace.events("bundles")]
    assert sorted(asked, key=str) == [[{"CPU": 1, "GPU": 0.5}], [{"CPU": 1, "GPU": 1}]]


def test_a_sweep_goes_on_drawing_when_its_time_budget_is_raised(sweep):
    space = {"x": {"uniform": [0, 1]}}
    task = sweep(
        entrypoint="ordinary:fails_in_the_first_attempt", search_space=space, num_samples=8, max_concurrent_trials=1
    )
    task.fail(time_budget=3)
    assert len(task.state.trials) < 8

    assert task.succeed(time_budget=600)["trial_count"] == 8
