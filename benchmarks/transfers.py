"""Large checkpoints: the rate beside s5cmd, the memory, and the bytes that a resume fetches."""

import multiprocessing
import os
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

from airflow_provider_xtrain.checkpoint.local_copy import LocalCopy
from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.checkpoint.writer import files_in, upload
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.store.s3_client import default_client
from benchmarks.memory import Peak
from benchmarks.slow_link import SlowLink
from tests.support.s3 import find_tool

PATH = "attempts/1/checkpoints/one"
MIB = 1 << 20


def rates(rig):
    s5cmd = find_tool("s5cmd")
    assert s5cmd, "Install conda-forge's package s5cmd in .tools, or on PATH."
    uri = f"s3://{rig.s3.bucket}/rates"
    with SlowLink(rig.s3.port) as link:
        command = [
            s5cmd,
            "--endpoint-url",
            link.endpoint,
            "--log=error",
            "--numworkers=32",
            "cp",
            "-c",
            "32",
            "-p",
            "8",
        ]
        for name, count, size in (("one 1 GiB file", 1, 1024 * MIB), ("2,000 files of 64 KiB", 2000, 64 << 10)):
            source, target = _folder_with(rig.folder / "source", count, size), rig.folder / "target"
            files, ours_up, _ = _apart(link.endpoint, _upload, uri, source)
            theirs_up = _seconds([*command, f"{source}/*", f"{uri}/s5cmd/"])
            _, ours_down, _ = _apart(link.endpoint, _download, uri, files, target)
            theirs_down = _seconds([*command, f"{uri}/s5cmd/*", f"{target}/s5cmd/"])
            for way, ours, theirs in (("Upload", ours_up, theirs_up), ("Download", ours_down, theirs_down)):
                yield (
                    f"{way} of {name}, MB/s",
                    {"ours": count * size / ours / 1e6, "s5cmd": count * size / theirs / 1e6},
                )
            _remove(rig, uri, source, target)


def memory(rig):
    uri, up, down = f"s3://{rig.s3.bucket}/memory", {}, {}
    for gib in (10, 1):
        source, target = _folder_with(rig.folder / "source", 1, gib << 30), rig.folder / "target"
        files, _, up[f"{gib} GiB"] = _apart(rig.s3.endpoint, _upload, uri, source)
        _, _, down[f"{gib} GiB"] = _apart(rig.s3.endpoint, _download, uri, files, target)
        _remove(rig, uri, source, target)
    yield "Extra memory in an upload, MiB", up
    yield "Extra memory in a download, MiB", down


def resumes(rig):
    """FSDP2 ranks are processes with the real worker session, without Ray. Each reads through a relay of its own."""
    from tests.loop.support import start_processes, succeeded
    from tests.support.runs import Job

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, AWS_ENDPOINT_URL=rig.s3.endpoint))
        default_client.cache_clear()
        links = [stack.enter_context(SlowLink(rig.s3.port)) for _ in range(4)]
        through_links = partial(_use, [link.endpoint for link in links])

        def fetched(job, **options):
            before = [link.received for link in links]
            succeeded(start_processes(job, 4, _train, prepare=through_links, **options))
            return [link.received - earlier for link, earlier in zip(links, before, strict=True)]

        for saved_by in (4, 3):
            run = Run.newest(f"s3://{rig.s3.bucket}/resumes-{saved_by}", Access())
            job = Job(run)
            succeeded(start_processes(job, saved_by, _train, prepare=partial(_use, [rig.s3.endpoint] * 4)))
            size = run.journal.read().kept()[-1].size / MIB
            if saved_by == 4:
                yield "Fetched on a restart on the node, MiB", {"ours": sum(fetched(job)) / MIB, "checkpoint": size}
            most = max(fetched(Job(run), own_nodes=True)) / MIB
            yield f"Most that one of 4 ranks fetches, saved by {saved_by}, MiB", {"ours": most, "its share": size / 4}
            run.store.delete("")


def _use(endpoints, rank):
    os.environ["AWS_ENDPOINT_URL"] = endpoints[rank]


def _train():
    import torch

    from airflow_provider_xtrain.loop import Loop
    from tests.loop.support import sharded

    model = sharded(torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in Loop({"model": model, "optimizer": optimizer}).steps(
        [torch.full((1, 4096), float(torch.distributed.get_rank()))], 1
    ):
        model(batch).sum().backward()
        optimizer.step()


def _upload(uri, source):
    return upload(Access().open(uri), PATH, files_in(source))


def _download(uri, files, target):
    LocalCopy(CheckpointRef(f"{uri}/{PATH}", files), Access(), target / "files", target / "verified").whole_folder()


def _apart(endpoint, function, *arguments):
    """The function's value, its seconds, and its extra memory in MiB, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, endpoint, function, *arguments).result()


def _measured(endpoint, function, *arguments):
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    default_client()  # a worker has one long before its first transfer
    began = time.perf_counter()
    with Peak() as peak:
        value = function(*arguments)
    return value, time.perf_counter() - began, peak.extra / MIB


def _seconds(command):
    began = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"AWS_REGION": os.environ["AWS_DEFAULT_REGION"]})
    return time.perf_counter() - began


def _folder_with(folder, count, size):
    folder.mkdir()
    block = os.urandom(min(size, 64 * MIB))
    for number in range(count):
        with (folder / f"{number}.bin").open("wb") as file:
            file.writelines([block] * (size // len(block)))
    return folder


def _remove(rig, uri, *folders):
    rig.s3.access().open(uri).delete("")
    for folder in folders:
        shutil.rmtree(folder)
