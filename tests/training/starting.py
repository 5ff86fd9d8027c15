"""Writes down all that could tell a forked worker from one that started as a new Python process."""

import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow
import ray.train
import threadpoolctl
import torch
from tracing import note, once


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**2


def describe(config):
    torch.optim.SGD([torch.zeros(1)])  # which imports more of torch, and sets a variable
    print("to stdout")
    print("to stderr", file=sys.stderr)
    os.write(1, b"from C\n")
    loaders = (
        torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=how) for how in config["how"]
    )
    status = dict(line.split(":\t") for line in Path("/proc/self/status").read_text().splitlines())
    note(
        config,
        "process",
        parent=Path(f"/proc/{os.getppid()}/cmdline").read_text(),
        server=int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]),
        draws=[random.random(), np.random.rand(), torch.rand(1).item()],
        variables=dict(os.environ),
        same={
            "threads": [torch.get_num_threads(), pyarrow.cpu_count()],
            "pools": sorted({(pool["internal_api"], pool["num_threads"]) for pool in threadpoolctl.threadpool_info()}),
            "gpus": len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")),
            "cuda": torch.cuda.is_initialized(),
            "batches": [[int(batch) for batch in loader] for loader in loaders],
            "signals": [status["SigBlk"], status["SigIgn"], str(signal.getsignal(signal.SIGCHLD))],
            "limits": [resource.getrlimit(resource.RLIMIT_NOFILE), status["Umask"], status["Cpus_allowed"], os.nice(0)],
            "oom_score": Path("/proc/self/oom_score_adj").read_text(),
            "path": [path for path in sys.path if "runtime_resources" not in path],
            "title": Path("/proc/self/cmdline").read_text()[:5],
        },
    )


def in_environment(config):
    import only_in_environment

    note(
        config, "process", parent=Path(f"/proc/{os.getppid()}/cmdline").read_text(), found=only_in_environment.__file__
    )


def fills_memory(config):
    kept = [np.ones(2**27) for _ in range(config["gib"])]
    time.sleep(60 * bool(kept))


def needs_empty_folders(config):
    os.mkdir("out")
    os.mkdir(Path(ray.train.get_context().get_storage().experiment_fs_path, "out"))
    if once(config, "kill"):
        os.kill(os.getpid(), signal.SIGKILL)
