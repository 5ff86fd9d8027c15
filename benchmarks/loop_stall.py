"""What `Loop` costs a training step, without a cluster: `python -m benchmarks.loop_stall [MiB ...]`.

The worker's session, the coordinator and the journal are the real ones, on a temporary folder. The coordinator runs on
a thread, so a stall here lacks the one call to an actor that it has on Ray. The model is on a GPU if there is one.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
from torch.utils.data import DataLoader

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.loop.trees import tensors_of
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.failures.outcome import Outcome
from benchmarks.memory import Peak
from tests.support.runs import Job, new_run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 512
"""A layer then has 1 MiB of weights. With its bias and Adam's state, that is 3 MiB in 8 tensors."""


def measure(sizes_mib=(256, 2560), repeats=5):
    """Medians. Each size gets a new process, so that its memory is its own."""
    return {
        "device": DEVICE,
        "log_seconds": _apart(_log_cost),
        "checkpoints": {size: _apart(_checkpoint_cost, size, repeats) for size in sizes_mib},
    }


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_a_run, function, *arguments).result()


def _in_a_run(function, *arguments):
    torch.set_num_threads(1)  # as in a Ray worker with one CPU
    with tempfile.TemporaryDirectory() as folder:
        job = Job(new_run(folder), Spec("benchmark:train", keep_checkpoints=1))
        (outcome,) = job.train(lambda session: function(session, *arguments))
    if isinstance(outcome, Outcome):
        raise RuntimeError(outcome.detail or outcome.message)
    return outcome


def _log_cost(_):
    loop, loss, costs = Loop({}), torch.ones((), requires_grad=True, device=DEVICE) * 2, []
    for _ in loop.epochs(1):
        for _ in loop.batches(DataLoader(range(5000))):
            began = time.perf_counter()
            loop.log(loss=loss, lr=0.1)
            costs.append(time.perf_counter() - began)
    return median(costs)


def _checkpoint_cost(session, size_mib, repeats):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(round(size_mib / 3)))).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, WIDTH, device=DEVICE)).sum().backward()
    optimizer.step()
    tensors = tensors_of([model.state_dict(), optimizer.state_dict()]).values()
    size = sum(tensor.nbytes for tensor in tensors)

    stalls, left = [], None
    with Peak() as peak:
        loop = Loop({"model": model, "optimizer": optimizer}, every_steps=1)
        for _ in loop.epochs(1):
            for _ in loop.batches(DataLoader(range(repeats + 2))):
                if left:
                    stalls.append(time.perf_counter() - left)
                session.wait()  # checkpoints are further apart than an upload is long
                optimizer.step()
                model[-1].bias.sum().item()  # waits for the GPU, so that the step is not counted as a stall
                left = time.perf_counter()
    copy = _one_copy(size, repeats)  # last, as torch would lend its pinned block to the snapshot
    return {
        "state_bytes": size,
        "tensors": len(tensors),
        "copy_seconds": copy,
        "first_stall_seconds": stalls[0],
        "stall_seconds": median(stalls[1:]),
        "stall_per_copy": median(stalls[1:]) / copy,
        "extra_memory_per_state": peak.extra / size,
    }


def _one_copy(size, repeats):
    """Between two contiguous blocks that the process has already touched. From a GPU, into pinned memory."""
    source = torch.ones(size, dtype=torch.uint8, device=DEVICE)
    target, costs = torch.zeros(size, dtype=torch.uint8, pin_memory=source.is_cuda), []
    for _ in range(repeats):
        began = time.perf_counter()
        target.copy_(source)
        costs.append(time.perf_counter() - began)
    return median(costs)


if __name__ == "__main__":
    print(json.dumps(measure([int(size) for size in sys.argv[1:]]) if sys.argv[1:] else measure(), indent=2))
