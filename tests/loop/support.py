"""A small training with every source of randomness, and ways to run it under the real session."""

import multiprocessing
import os
import random
import signal
import tempfile
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.results import read_metrics
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.coordinator.messages import RankInfo
from airflow_provider_xtrain.runtime.coordinator.resume import Resume
from airflow_provider_xtrain.runtime.worker.session import WorkerSession, current_session
from tests.support.runs import Job


class Killed(Exception):
    pass


class Noisy(Dataset):
    """Augments with all three generators, and remembers what it was asked for."""

    def __init__(self, length=22):
        self.rows = torch.randn(length, 4, generator=torch.Generator().manual_seed(1))
        self.read = []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return index, self.rows[index] + 0.1 * (torch.rand(4) + random.random() + np.random.rand())


def make_model():
    return nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 1))


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def distributed(model):
    return DistributedDataParallel(model) if dist.is_initialized() else model


def sharded(model, shape=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shape, device = shape or (dist.get_world_size(),), next(model.parameters()).device.type
    mesh = init_device_mesh(device, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(
    die_at=None, die=None, epochs=3, accumulate=1, wrap=distributed, device="cpu", length=22, loader=None, **options
):
    """Returns the final weights, and the samples of each step. `die_at` is a step, or ("end", epoch)."""
    seed_all(0)
    model = make_model().to(device)
    parallel = wrap(model)
    seed_all(dist.get_rank() if dist.is_initialized() else 0)
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    batches = DataLoader(Noisy(length), batch_size=4, shuffle=True, **(loader or {}))
    loop = Loop({"model": parallel, "optimizer": optimizer, "schedule": schedule}, **options)
    seen = {}

    def reach(point):
        if point == die_at:
            if die:
                die()
            raise Killed

    for epoch in loop.epochs(epochs):
        parallel.train()
        loop.log(lr=schedule.get_last_lr()[0], drawn=random.random() > 2)
        for indices, rows in loop.batches(batches):
            reach(loop.step)
            seen[loop.step] = indices.tolist()
            applies = loop.step % accumulate == 0
            with nullcontext() if applies or not hasattr(parallel, "no_sync") else parallel.no_sync():
                loss = (parallel(rows) - rows.sum(1, keepdim=True) * random.random() - np.random.rand()).square().mean()
                loss.backward()
            if applies:
                optimizer.step()
                optimizer.zero_grad()
            loop.log(loss=loss)
        schedule.step()
        reach(("end", epoch))
        parallel.eval()
        with torch.no_grad():
            loop.log(validation=parallel(torch.randn(3, 4, device=device)).sum())
    state = model.state_dict()
    return {name: getattr(tensor, "full_tensor", tensor.clone)().cpu().numpy() for name, tensor in state.items()}, seen


def same(weights, others):
    return weights.keys() == others.keys() and all(
        weights[name].tobytes() == others[name].tobytes() for name in weights
    )


def attempt(run, function, spec=None, trial=""):
    """One attempt in this process. Returns the function's value, or its `Outcome`."""
    return Job(run, spec).train(lambda _: function(), trial=trial)[0]


def history(run, *names):
    """One row for each step."""
    rows = {}
    for row in read_metrics(run.uri):
        rows.setdefault(row["step"], {}).update(row)
    return [{name: row.get(name) for name in names} if names else row for row in rows.values()]


def checkpoints(run, trial=""):
    return run.journal.read().kept(trial)


def newest(run):
    return Path(run.uri, checkpoints(run)[-1].path)


def kill_after_commit():
    current_session().wait()
    dist.barrier()
    # A loader's workers would keep this rank's pipe open for seconds, and torch would report their death.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for loader_worker in multiprocessing.active_children():
        loader_worker.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def attempt_on(ranks, run, function, spec=None, backend="gloo", timeout=120, meanwhile=None, own_nodes=False):
    """One attempt with a process for each rank. Returns each rank's value or `Outcome`; None if it was killed.

    With `own_nodes`, the ranks share no scratch folder.
    """
    job = Job(run, spec)
    start = partial(start_processes, job, ranks, function, backend, timeout, meanwhile, own_nodes)
    try:
        outcomes = start()
        while job.call(Resume.falls_back, ""):
            outcomes = start()
        return outcomes
    finally:
        job.call(Commits.close, False)


def start_processes(job, ranks, function, backend="gloo", timeout=120, meanwhile=None, own_nodes=False, prepare=None):
    """One start of a job's workers. Each first calls `prepare(rank)`."""
    token = uuid.uuid4().hex
    forkserver = multiprocessing.get_context("forkserver")
    forkserver.set_forkserver_preload([__name__, "torch._dynamo"])  # which an optimizer imports, in seconds
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/coordinator", backlog=16) as listener:
        threading.Thread(target=_serve, args=(listener, job), daemon=True).start()
        context = replace(job.context, coordinator=_Client(listener.address))

        def launch(rank):
            receiver, sender = forkserver.Pipe(duplex=False)
            arguments = (
                context,
                RankInfo("", token, rank, ranks),
                folder,
                backend,
                timeout,
                own_nodes,
                prepare,
                function,
                sender,
            )
            process = forkserver.Process(target=_work, args=arguments)
            process.start()
            sender.close()
            return process, receiver

        def outcome(receiver):
            with suppress(EOFError):
                assert receiver.poll(300), "a rank hangs"
                return receiver.recv()

        processes, receivers = zip(*map(launch, range(ranks)), strict=True)
        try:
            with ThreadPoolExecutor(ranks) as pool:
                outcomes = pool.map(outcome, receivers)
                if meanwhile:
                    meanwhile(job)
                return list(outcomes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def succeeded(outcomes):
    for outcome in outcomes:
        assert not isinstance(outcome, Outcome), outcome.detail or outcome.message
    return outcomes


class _Client:
    def __init__(self, address):
        self.address = address

    def call(self, *call):
        with Client(self.address) as connection:
            connection.send(call)
            value, error = connection.recv()
        if error:
            raise error
        return value


def _serve(listener, job):
    def answer(connection):
        with connection, suppress(OSError, EOFError):
            call = connection.recv()
            try:
                reply = job.call(*call), None
            except Exception as error:
                reply = None, error
            connection.send(reply)

    with suppress(OSError):
        while True:
            threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()


def _work(context, rank_info, folder, backend, timeout, own_nodes, prepare, function, sender):
    if prepare:
        prepare(rank_info.rank)
    if own_nodes:
        tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank_info.rank)
    elif torch.cuda.is_available():
        torch.cuda.set_device(rank_info.rank % torch.cuda.device_count())
    dist.init_process_group(
        backend, f"file://{folder}/store", timedelta(seconds=timeout), rank_info.world_size, rank_info.rank
    )
    session = WorkerSession(context, rank_info, "node")
    try:
        session.begin()
        value = function()
        session.finish()
    except BaseException as error:
        traceback.print_exc()
        value = session.fail(error)
    session.close()
    sender.send(value)
    if not isinstance(value, Outcome):
        threading.Event().wait()  # its exit would break the connections of ranks that still work
