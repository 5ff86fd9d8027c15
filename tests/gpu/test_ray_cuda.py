"""Jobs on a Ray that has a real GPU. Needs torch, boto3 and Ray, but not Airflow."""

import pytest
import torch

from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from airflow_provider_xtrain.run.store import Access
from tests.support.trainings import Training

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    def make(function, **config):
        folder = tmp_path_factory.mktemp(function)
        arguments = {"entrypoint": f"on_gpu:{function}", "config": config, "use_gpu": True}
        return Training(cluster, str(folder / "runs"), Access(), folder / "trace", **arguments)

    with LocalRay(tmp_path_factory.mktemp("ray"), ["--num-cpus=4"]) as cluster:
        yield make


def test_a_killed_gpu_worker_is_restarted_and_ends_with_the_same_bits(on_gpu):
    undisturbed, killed = on_gpu("train"), on_gpu("train", killed_at=13)

    assert killed.succeed()["metrics"] == undisturbed.succeed()["metrics"]
    assert killed.state.result["metrics"]["on_gpu"]
    assert "Loaded and verified the checkpoint of step 10" in killed.log
    assert killed.state.kept()[-1].files["model.pt"] == undisturbed.state.kept()[-1].files["model.pt"]


@pytest.mark.parametrize(
    ("function", "cause", "message"),
    [
        ("runs_out_of_memory", "out_of_memory", "CUDA out of memory"),
        ("indexes_out_of_range", "user_error", "device-side assert"),
    ],
)
def test_a_real_cuda_error_gets_its_cause_and_no_restart(on_gpu, function, cause, message):
    task = on_gpu(function)

    assert message in str(task.fail())
    assert task.state.attempt.outcome.cause == cause
    assert not task.state.attempt.restarts


def test_a_worker_is_forked_before_cuda_is_initialised_and_can_then_use_it(on_gpu):
    task = on_gpu("describe_start")

    assert task.succeed()["metrics"] == {"is_forked": True, "sum": 3}
    assert "without the fork server" not in task.log
