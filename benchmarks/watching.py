"""What watching for hangs costs a rank, and what the ranks cost the coordinator. Neither needs Ray."""

import asyncio
import multiprocessing
import time
from statistics import median
from types import SimpleNamespace

from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.coordinator.coordinator import Coordinator
from airflow_provider_xtrain.runtime.coordinator.messages import RankInfo, RankReport, WorkerLocation
from airflow_provider_xtrain.runtime.coordinator.resume import Resume
from airflow_provider_xtrain.runtime.worker.rank_monitor import monitoring
from tests.support.runs import claim, new_run

STEP_SECONDS = 0.02


def overhead(rig):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield "A step of 20 ms that holds the GIL, s", pool.apply(_step_times, (str(rig.folder / "store"),))


def _step_times(store_file):
    """The step is Python code, so each moment that the watching thread takes is lost to it."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{store_file}", rank=0, world_size=1)
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    began = time.perf_counter()
    _compute(1_000_000)
    additions = int(1_000_000 * STEP_SECONDS / (time.perf_counter() - began))

    def mean_step():
        """Scaled to 20 ms of computing, as a shared machine's speed varies by more than what is measured here."""
        computing = 0
        began = time.perf_counter()
        for _ in range(150):
            before = time.thread_time()
            _compute(additions)
            computing += time.thread_time() - before
            dist.all_reduce(weight.grad)
            optimizer.step()
        return (time.perf_counter() - began) * STEP_SECONDS / computing

    context = SimpleNamespace(spec=Spec("a:b"), coordinator=SimpleNamespace(call=lambda *_: None))
    watched, unwatched = [], []
    for _ in range(7):
        unwatched.append(mean_step())
        with monitoring(context, RankInfo("", "group", 0, 2)):
            watched.append(mean_step())
    return {"watched": median(watched), "unwatched": median(unwatched)}


def _compute(additions):
    total = 0
    for number in range(additions):
        total += number


def coordinator_cpu(rig):
    reports, commits = {}, {}
    for ranks in (4096, 64):
        run = new_run(rig.folder / f"ranks-{ranks}")
        report, commit = asyncio.run(_cpu_seconds(Coordinator(run.uri, claim(run)), ranks))
        reports[f"{ranks} ranks"], commits[f"{ranks} ranks"] = report / ranks, commit / ranks
    yield "The coordinator's CPU time for a report, s a rank", reports
    yield "The same with a commit of one file a rank", commits


async def _cpu_seconds(coordinator, count):
    ranks = [RankInfo("", "group", rank, count) for rank in range(count)]
    await asyncio.gather(*(coordinator.call(Resume.join, rank, WorkerLocation("node", 1, "")) for rank in ranks))

    async def report(rank, call, saves):
        files = [f"shard-{rank.rank}"] if saves else []
        await coordinator.call(Commits.report, rank, call, RankReport({"loss": 1.0}, files, True), False)
        if saves:
            await coordinator.call(Commits.finish_upload, rank, call, {files[0]: {"size": 1, "sha256": "0" * 64}})

    took = {False: [], True: []}
    for call, saves in enumerate([False, True] * 9, 1):
        began = time.process_time()
        await asyncio.gather(*(report(rank, call, saves) for rank in ranks))
        took[saves].append(time.process_time() - began)
    return median(took[False]), median(took[True])
