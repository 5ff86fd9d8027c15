"""Costs on Airflow's side as runs grow long and many. The Jobs API is simulated; S3 is real."""

import asyncio
import gc
import os
import subprocess
import sys
import time
from operator import sub
from statistics import median
from types import SimpleNamespace

import psutil

from airflow_provider_xtrain.launch.jobs import Job
from airflow_provider_xtrain.launch.watcher import Watch, Watcher
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.journal.entries import Checkpoint
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.leases import WatcherLease
from airflow_provider_xtrain.runtime.coordinator.run_writer import RunWriter
from airflow_provider_xtrain.runtime.driver.output import CHUNK_BYTES
from tests.support.runs import claim

_IMPORT = """
import time
began = time.perf_counter()
from airflow.sdk import DAG, BaseOperator
between = time.perf_counter()
from airflow_provider_xtrain import XTrainOperator
print(between - began, time.perf_counter() - between)
"""
_FAKE_RAY = """
import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
class Running(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", 4096
    def do_GET(self):
        body = json.dumps({"status": "RUNNING", "submission_id": self.path.rpartition("/")[2]}).encode()
        self.send_response(200); self.send_header("Content-Length", len(body)); self.end_headers()
        self.wfile.write(body)
    def log_message(self, *_): pass
ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", 0), Running)
print(server.server_port, flush=True)
server.serve_forever()
"""


def import_cost(_):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    runs = [subprocess.check_output([sys.executable, "-c", _IMPORT], env=env).split()[-2:] for _ in range(8)][1:]
    sdk, ours = (median(float(run[column]) for run in runs) for column in (0, 1))
    yield "Import, s", {"ours": ours, "airflow.sdk": sdk}


def long_runs(rig):
    polls, resumes = {}, {}
    for checkpoints, megabytes in ((10_000, 1000), (100, 10)):
        label = f"{checkpoints:,} checkpoints"
        run = Run.newest(f"s3://{rig.s3.bucket}/long-{checkpoints}", rig.s3.access())
        writer, log = RunWriter(run, claim(run)), Chunks(run.store, 1, "log")
        for step in range(1, checkpoints + 1):
            files = {"state.pt": {"size": 1, "sha256": "0" * 64}}
            writer.write_commit(Checkpoint(f"attempts/1/checkpoints/{step}", files, {"loss": 1 / step}, step, step))
        count = megabytes * 10**6 // CHUNK_BYTES
        for _ in range(count):
            log.append((b"x" * 127 + b"\n") * (CHUNK_BYTES // 128))
        lease = WatcherLease(run.store, 1)
        lease.log_chunk = count
        lease.renew()
        cluster = SimpleNamespace(find=lambda *_: Job("RUNNING"))
        watch = Watch(run.uri, 1, poll_interval=0, outage_timeout=300)

        def resume(run=run):
            """What a new try and its job read before they can train."""
            fresh = Run.newest(run.uri.rpartition("/")[0], run.access)
            RunWriter(fresh, 2).leftovers()
            WatcherLease(fresh.store, 1)

        polls[label], resumes[label] = _time(Watcher(watch, run, cluster, print).poll), _time(resume)
    yield "One poll, s", polls
    yield "One resume, s", resumes


def _time(work):
    took = []
    for _ in range(21):
        began = time.perf_counter()
        work()
        took.append(time.perf_counter() - began)
    return median(took)


def many_triggers(rig, count=500):
    os.environ["AWS_ENDPOINT_URL_S3"] = rig.s3.endpoint
    runs = [Run.newest(f"s3://{rig.s3.bucket}/many/{number}", rig.s3.access()) for number in range(count + 1)]
    uris = [run.uri for run in runs if claim(run)]
    with subprocess.Popen([sys.executable, "-c", _FAKE_RAY], stdout=subprocess.PIPE) as ray:
        try:
            lag, collection, memory = asyncio.run(_defer(uris, f"http://127.0.0.1:{int(ray.stdout.readline())}"))
        finally:
            ray.kill()
    yield f"{count} deferred runs: longest block of the loop, s", {"ours": lag}
    yield f"{count} deferred runs: longest garbage collection, s", {"ours": collection}
    yield f"{count} deferred runs: memory for each, MB", {"ours": memory / count / 1e6}


async def _defer(uris, address):
    from airflow_provider_xtrain.triggers import XTrainTrigger

    triggers = [XTrainTrigger(Watch(uri, 1, 2, 300).to_json(), {"address": address}, None) for uri in uris]
    tasks = [asyncio.ensure_future(anext(triggers[0].run()))]  # the first pays for imports and clients
    await asyncio.sleep(3)
    gc.collect()
    before = psutil.Process().memory_info().rss
    tasks += [asyncio.ensure_future(anext(trigger.run())) for trigger in triggers[1:]]
    moments = []
    gc.callbacks.append(lambda *_: moments.append(time.monotonic()))  # before and after each collection
    lag, over = 0.0, time.monotonic() + 40
    while (began := time.monotonic()) < over:
        await asyncio.sleep(0.01)
        lag = max(lag, time.monotonic() - began - 0.01)
    assert all(trigger._watcher for trigger in triggers)
    assert not any(task.done() for task in tasks)
    gc.callbacks.pop()
    memory = psutil.Process().memory_info().rss - before
    for task in tasks:
        task.cancel()
    await asyncio.sleep(1)
    return lag, max(map(sub, moments[1::2], moments[::2]), default=0), memory
