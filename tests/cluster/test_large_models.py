"""What large models and streamed data need, on real Ray and S3, with small files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_provider_xtrain import cli, read_metrics
from airflow_provider_xtrain.loop import load_weights
from airflow_provider_xtrain.run.store.s3_client import default_client
from airflow_provider_xtrain.runtime.common.scratch import job_scratch_name, scratch_root
from tests.support.docs import ROOT
from tests.support.proxy import Proxy
from tests.support.trainings import CODE, NO_TORCH
from tests.support.waiting import wait_for
from tests.training.tiny_lm import TinyModel


@pytest.mark.slow
def test_a_sharded_model_on_a_stream_is_killed_ends_with_the_same_bits_and_is_exported(
    training, s3, tmp_path, monkeypatch, request
):
    code = tmp_path / "code"
    code.mkdir()
    for file in (ROOT / "dags/training/streamed_lm.py", CODE / "tiny_lm.py"):
        shutil.copy(file, code)
    config = {"lr": 0.01, "steps": 30, "save_every": 5}
    undisturbed, killed = (
        training(entrypoint="tiny_lm:train", code_dir=str(code), num_workers=2, config=config | {"kill_at": step})
        for step in (0, 23)
    )
    expected = undisturbed.succeed()
    with Proxy(s3.endpoint) as proxy:
        killed.variables = {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        result = killed.succeed()

    assert [restart.cause for restart in killed.state.attempt.restarts] == ["crashed"]
    assert "The resume is exact" in killed.log
    assert [path for method, path in proxy.requests if method == "GET" and "/checkpoints/" in path] == []
    wait_for(lambda: not (scratch_root() / job_scratch_name(killed.state.run_id, 1)).exists())

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    default_client.cache_clear()
    request.addfinalizer(default_client.cache_clear)
    assert read_metrics(result) == read_metrics(expected)
    config_file = tmp_path / "config.json"
    config_file.write_text('{"model_type": "tiny"}')
    assert cli.main(["export", result["run_uri"], str(tmp_path / "out"), "--config", str(config_file)]) == 0
    exported, expected_weights = load_file(tmp_path / "out/model.safetensors"), load_weights(expected)
    torch.testing.assert_close(exported, dict(expected_weights), rtol=0, atol=0)
    TinyModel().load_state_dict(exported)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "tiny"}


def test_checkpoints_that_the_code_stores_itself_are_copied_and_committed(training, s3, s3_uri):
    config = {"size": 9 << 20, "elsewhere": f"{s3_uri}/own?endpoint_override={s3.endpoint}&region=us-east-1"}
    task = training(entrypoint="large:stored_by_itself", trainer=NO_TORCH, num_workers=2, config=config)
    with Proxy(s3.endpoint) as proxy:
        proxy.seen, task.variables = [], {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
        task.start().until(lambda: len(task.trace.events("went on")) == 2)  # while both uploads are held
        assert [checkpoint.step for checkpoint in task.state.kept()] == [1]
        task.trace.open("upload")
        assert task.finish()["metrics"] == {"step": 5}

    writes = [(path, headers) for method, path, headers in proxy.seen if method == "PUT" and "/checkpoints/" in path]
    from_s3 = [headers["x-amz-copy-source"] for path, headers in writes if "/000001-" in path or "/000002-" in path]
    assert len(list(filter(None, from_s3))) == len(from_s3) == 6
    assert [(event["step"], event["files"]) for event in task.trace.events("loaded")] == [
        (2, ["shard-0", "shard-1", "step"])
    ] * 2
    storage = task.trace.events("storage")[-1]
    assert [name for name in storage["holds"] if name.isdigit()] == ["5"]
    wait_for(lambda: not Path(storage["folder"]).exists())
