"""A script through the provider, beside the same script under `torchrun`."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from statistics import median

from benchmarks.rig import CODE
from tests.support.trainings import Trace
from tests.support.waiting import wait_for


def measure(rig):
    restarts = [(_our_restart(rig), _torchruns_restart(rig)) for _ in range(3)]
    ours, torchruns = map(median, zip(*restarts, strict=True))
    yield "Script killed to next step, s", {"ours": ours, "torchrun": torchruns}

    for files in (0, 100_000):
        with rig.script("steps", files, num_workers=1, max_failures=0) as job:
            (ours,) = wait_for(lambda: job.trace.events("steps"), 600, every=2)
        trace = _new_trace(rig)
        with _torchrun(trace, 1, "steps", files):
            (torchruns,) = wait_for(lambda trace=trace: trace.events("steps"), 600, every=2)
        yield f"A step with {files:,} files, s", {"ours": ours["seconds"], "torchrun": torchruns["seconds"]}

    with rig.script("stalls", num_workers=1) as job:
        rig.finish(job)
    stall = median(event["seconds"] for event in job.trace.events("stall"))
    yield "A script's stall after a save of 256 MiB, s", {"ours": stall, "one copy": _copy_seconds(rig.folder)}


def _our_restart(rig):
    with rig.script("restart", num_workers=2) as job:
        killed = _kill_rank_1(job.trace)
        return _second_start(job.trace) - killed


def _torchruns_restart(rig):
    """It is started again the moment that it has ended."""
    trace = _new_trace(rig)
    with _torchrun(trace, 2, "restart") as first:
        killed = _kill_rank_1(trace)
        first.wait()
    with _torchrun(trace, 2, "restart"):
        return _second_start(trace) - killed


def _kill_rank_1(trace):
    (first,) = wait_for(lambda: trace.events("step", rank=1))
    time.sleep(4)
    os.kill(first["pid"], signal.SIGKILL)
    return time.time()


def _second_start(trace):
    return wait_for(lambda: trace.events("step", rank=1)[1:])[0]["time"]


def _new_trace(rig):
    return Trace(rig.folder / uuid.uuid4().hex[:8])


@contextmanager
def _torchrun(trace, ranks, *args):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command += [CODE / "script.py", trace.folder, *map(str, args)]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=trace.folder, env=variables, stderr=subprocess.DEVNULL) as process:
        yield process


def _copy_seconds(folder):
    source = folder / "copied"
    source.write_bytes(os.urandom(256 << 20))
    seconds = []
    for number in range(5):
        began = time.perf_counter()
        copy = folder / f"copy-{number}"
        shutil.copyfile(source, copy)
        seconds.append(time.perf_counter() - began)
        copy.unlink()
    return median(seconds)
