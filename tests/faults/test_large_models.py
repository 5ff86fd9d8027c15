"""Slow saves, and Ray Data as a stream."""

import pytest

from tests.support.proxy import Proxy
from tests.support.trainings import NO_TORCH


@pytest.fixture
def slow_save(training, s3):
    """Its one checkpoint takes 45 s to upload, and it then hangs."""
    with Proxy(s3.endpoint) as proxy:
        proxy.delay(45, "PUT", "partNumber=2")
        task = training(entrypoint="large:saves_slowly", trainer=NO_TORCH, config={"size": 20 << 20})
        task.variables = {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        yield task


def test_a_long_upload_is_no_stall_shows_its_progress_and_a_stop_waits_for_it(slow_save, ray):
    slow_save.start(stall_timeout=8, max_failures=0).until(
        lambda: "Uploading the checkpoint of step 1: " in slow_save.log
    )
    ray.jobs.stop(slow_save.attempt.job_id)

    assert "Cause: stopped" in str(slow_save.finish())
    assert "of 20.0 MiB, at " in slow_save.log
    assert [checkpoint.step for checkpoint in slow_save.state.kept()] == [1]


def test_stop_timeout_cuts_the_wait_short(slow_save, ray):
    slow_save.start(stop_timeout=2).until(lambda: slow_save.trace.events("reported"))
    ray.jobs.stop(slow_save.attempt.job_id)

    assert "Cause: stopped" in str(slow_save.finish())
    assert ("Raise stop_timeout" in slow_save.log, slow_save.state.kept()) == (True, [])


def test_a_dataset_from_a_function_resumes_by_skipping_and_validation_is_not_split(training):
    datasets = {"train": "large:squares", "validation": {"function": "large:squares", "split": False}}
    task = training(entrypoint="large:reads_a_shard", num_workers=2, datasets=datasets, config={"rows": 32})
    task.succeed()

    assert task.trace.steps() == list(range(1, 9))
    assert "Each rank reads and drops 4 batches first" in task.log
    assert "The resume is " in task.log
    squares = [number**2 for number in range(32)]
    assert [sorted(event["rows"]) for event in task.trace.events("validation")] == [squares] * 2
