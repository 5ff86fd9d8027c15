"""Hand-offs, datasets and other storage, on real Ray."""

import pytest

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.store import Access
from tests.support.trainings import NO_TORCH, Training


def test_a_plain_folder_starts_a_run_warm_until_it_has_progress_of_its_own(training, s3, s3_uri):
    upstream = s3.access().open(f"{s3_uri}/plain-ray/checkpoint_000009")
    upstream.write("rank-0", b'{"step": 9, "total": 100}')
    task = training(trainer=NO_TORCH, resume_from_checkpoint=upstream.uri, may_change=["inherit_step"])

    error = task.fail(config={"steps": 3, "inherit_step": True})
    assert isinstance(error, InputError)
    assert "returned without reporting anything" in str(error)

    task.fail(config={"steps": 3, "raise_after": [2]}, may_change=["inherit_step", "raise_after"])
    assert task.succeed()["metrics"]["total"] == 106
    assert task.trace.steps() == [1, 2, 3]
    assert upstream.files() == {"rank-0": 25}


@pytest.mark.parametrize(
    ("name", "content", "is_sweep"),
    [
        ("rows.csv", b"\xef\xbb\xbfa;b\r\n1;x\r\n\r\n2;y\r\n;\r\n3;z\r\n4;w\r\n", False),
        ("rows.jsonl", b'{"a":1,"b":"x"}\n{"a":2,"b":"y"}\n\n{"a":3,"b":"z"}\n{"a":4,"b":"w"}\n', True),
    ],
)
def test_datasets_are_sharded_over_workers_that_hold_every_cpu(training, s3, s3_uri, name, content, is_sweep):
    s3.access().open(s3_uri).write(f"data/{name}", content)
    task = training(entrypoint="counting:read_data", trainer=NO_TORCH, num_workers=2, sweep=is_sweep)
    task.succeed(resources_per_worker={"CPU": 2}, datasets={"rows": f"{s3_uri}/data"})

    shards = [event["rows"] for event in task.trace.events("rows")]
    assert [len(shard) for shard in shards] == [2, 2]
    assert sorted((row["a"], row["b"]) for shard in shards for row in shard) == list(enumerate("xyzw", 1))


def test_a_missing_dataset_fails_before_workers_start(training, s3_uri):
    task = training(trainer=NO_TORCH, datasets={"rows": f"{s3_uri}/nothing/*.parquet"})

    assert "missing or empty" in str(task.fail())
    assert "RayTrainWorker" not in task.log


def test_a_run_resumes_on_an_fsspec_filesystem(ray, tmp_path):
    task = Training(ray, f"local://{tmp_path}/runs", Access(), tmp_path, entrypoint="counting:train", trainer=NO_TORCH)
    task.fail(config={"steps": 3, "raise_after": [2]})

    assert task.succeed()["metrics"]["total"] == 6
    assert task.trace.steps() == [1, 2, 3]
