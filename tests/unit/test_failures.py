"""The classifier, with the libraries' own exception classes and their messages."""

import pyarrow
import pytest
import ray.exceptions as rays
import torch
import torch.distributed as dist
from botocore import exceptions as boto
from torch.distributed.checkpoint import CheckpointException

from airflow_provider_xtrain.run.decisions.result import advice, failure_of, record_outcome
from airflow_provider_xtrain.run.errors import (
    CredentialsError,
    DamagedCheckpointError,
    FencedError,
    InputError,
    StorageError,
)
from airflow_provider_xtrain.run.failures.causes import classify
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.runtime.coordinator.rendezvous import Rendezvous
from tests.support.contracts import commit
from tests.support.runs import Job, claim, new_run
from tests.support.waiting import wait_for


def aws(code, status):
    return boto.ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, "PutObject")


def caused_by(cause):
    error = RuntimeError("the training step failed")
    error.__cause__ = cause
    return error


def died(text, preempted=False):
    error = rays.RayActorError(error_msg=text)
    error._preempted = preempted
    return error


PIP = "runtime_env setup failed: ERROR: No matching distribution found for trasnformers"
LATE_DECIMAL = "In CSV column #1: CSV conversion error to int64: invalid value '12.5'"
WATCHDOG = "[PG ID 0 Rank 1] Process group watchdog thread terminated with exception: CUDA error: "


@pytest.mark.parametrize(
    ("failure", "cause", "remedy"),
    [
        (dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77, remote process exited"), "collective", "restart"),
        (dist.DistNetworkError("Connection reset by peer"), "collective", "restart"),
        (
            dist.DistStoreError("Timed out after 601 seconds waiting for clients. 1/2 clients joined."),
            "collective",
            "restart",
        ),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "collective", "restart"),
        (caused_by(dist.DistNetworkError("Broken pipe")), "collective", "restart"),
        (CheckpointException("read", {1: (StorageError("S3 did not answer"), None)}), "storage", "restart"),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), "gpu_fault", "restart"),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), "gpu_fault", "restart"),
        (dist.DistBackendError(WATCHDOG + "uncorrectable NVLink error detected"), "gpu_fault", "restart"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out_of_memory", "retry"),
        (torch.AcceleratorError("CUDA error: out of memory"), "out_of_memory", "retry"),
        (dist.DistBackendError("ncclUnhandledCudaError: Cuda failure 2 'out of memory'"), "out_of_memory", "retry"),
        (MemoryError(), "out_of_memory", "retry"),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), "user_error", "retry"),
        (dist.DistBackendError(WATCHDOG + "device-side assert triggered"), "user_error", "retry"),
        (dist.DistBackendError("NCCL error: ncclInvalidUsage: Duplicate GPU detected"), "user_error", "retry"),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), "user_error", "retry"),
        (ValueError("unknown back end: NCCL error"), "user_error", "retry"),
        (ConnectionError("the tracking server is down"), "user_error", "retry"),
        (rays.OutOfMemoryError("Task was killed due to the node running low on memory."), "out_of_memory", "retry"),
        (rays.WorkerCrashedError(), "crashed", "restart"),
        (died("The actor is dead because its worker process has died."), "crashed", "restart"),
        (died("The actor is dead because its node has died."), "node_lost", "restart"),
        (died("The actor died because its node was terminated.", preempted=True), "preempted", "restart"),
        (PIP, "bad_input", "person"),
        (
            f"WARNING: Retrying (Retry(total=4)) after connection broken by 'NewConnectionError'\n{PIP}",
            "bad_input",
            "retry",
        ),
        (rays.RuntimeEnvSetupError("trasnformers was not found in the package registry"), "bad_input", "person"),
        (aws("AccessDenied", 403), "user_error", "retry"),
        (type("InputError", (Exception,), {"response": {"Error": "text"}})(), "user_error", "retry"),
        (pyarrow.ArrowInvalid(LATE_DECIMAL), "user_error", "retry"),
        (aws("ExpiredToken", 400), "credentials", "retry"),
        (boto.NoCredentialsError(), "credentials", "retry"),
        (aws("SlowDown", 503), "storage", "restart"),
        (aws("KMS.ThrottlingException", 400), "storage", "restart"),
        (aws("Throttling", 400), "storage", "restart"),
        (boto.EndpointConnectionError(endpoint_url="http://s3"), "storage", "restart"),
        (boto.ReadTimeoutError(endpoint_url="http://s3"), "storage", "restart"),
        (aws("NoSuchKey", 404), "user_error", "retry"),
        (
            rays.RayTaskError("ReadCSV", f"ray::ReadCSV()\n{LATE_DECIMAL}", pyarrow.ArrowInvalid(LATE_DECIMAL)),
            "bad_input",
            "person",
        ),
        (InputError("no such module"), "bad_input", "person"),
        (DamagedCheckpointError("none is valid"), "storage", "person"),
        (CredentialsError("expired"), "credentials", "retry"),
        (StorageError("S3 is down"), "storage", "restart"),
        (FencedError("replaced"), "stopped", "retry"),
    ],
)
def test_the_table(failure, cause, remedy):
    verdict = classify(failure)
    assert (verdict.cause, verdict.remedy) == (cause, remedy)


def test_the_rank_that_failed_is_named_and_not_a_peer_that_lost_it_first(tmp_path):
    job = Job(new_run(tmp_path))

    def train(session):
        if session.rank_info.rank == 0:
            raise dist.DistBackendError("NCCL error: remote process exited")
        wait_for(lambda: job._coordinator._parts["Rendezvous"].groups[""].failure, every=0.005)
        raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    job.train(train, ranks=2)
    failure, _ = job.call(Rendezvous.remove_workers, "")
    assert (failure.cause, failure.rank) == ("gpu_fault", 1)


@pytest.mark.parametrize(
    ("outcome", "steps", "tries_left", "said"),
    [
        (
            Outcome("preempted", "its node was drained"),
            [7],
            True,
            "infrastructure, and new workers may get past it. Airflow will retry, and that resumes from step 7.",
        ),
        (
            Outcome("user_error", "no"),
            [],
            True,
            "Airflow will retry, and that starts again, as there is no checkpoint.",
        ),
        (Outcome("user_error", "no"), [], False, "there is no checkpoint. A clear keeps the DAG run's params"),
        (
            Outcome("bad_input", "no", permanent=True),
            [7],
            True,
            "Fix that first. No try is left. Clearing the task resumes",
        ),
    ],
)
def test_the_advice_gives_the_verdict_and_what_happens_next(tmp_path, outcome, steps, tries_left, said):
    run = new_run(tmp_path)
    claim(run)
    for step in steps:
        commit(run, 1, step)
    record_outcome(run, 1, outcome)
    assert said in advice(run.journal.state, tries_left)
    assert str(failure_of(run.journal.state, 1, tries_left)).endswith(advice(run.journal.state, tries_left))


NO_DEVICE = [
    RuntimeError("No CUDA GPUs are available"),
    torch.AcceleratorError("CUDA error: no CUDA-capable device is detected"),
    RuntimeError("CUDA driver initialization failed, you might not have a CUDA gpu."),
    ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
]
PEER_ACCESS = "Invalid access of peer GPU memory over nvlink or a hardware error"


@pytest.mark.parametrize(
    "error",
    [
        *NO_DEVICE,
        torch.AcceleratorError(f"CUDA error: {PEER_ACCESS}\nCompile with DSA to enable device-side assertions."),
        dist.DistBackendError(WATCHDOG + PEER_ACCESS),
        torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered\nEnable device-side assertions."),
        torch.AcceleratorError("CUDA error: unknown error"),
        RuntimeError("CUDA driver error: unknown error"),
        RuntimeError("Triton Error [CUDA]: unknown error"),
        RuntimeError(
            "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions? Error 999: unknown error"
        ),
        dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 999 'unknown error'"),
    ],
    ids=str,
)
def test_a_broken_gpu_is_the_machines_fault(error, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (classify(error).cause, classify(error).remedy) == ("gpu_fault", "restart")


@pytest.mark.parametrize("error", [*NO_DEVICE, RuntimeError("the tokenizer gave an unknown error")], ids=str)
def test_a_process_that_was_given_no_gpu_does_not_blame_the_machine(error, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert classify(error).cause == "user_error"


def test_a_ray_worker_that_asked_for_no_gpu_does_not_blame_the_machine(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    assert classify(NO_DEVICE[0]).cause == "user_error"
