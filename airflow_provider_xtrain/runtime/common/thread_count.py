"""Ray sets OMP_NUM_THREADS as an actor starts. In a forked worker, torch and NumPy have read it before that."""

import ctypes
import os
import sys
from pathlib import Path

_OPENBLAS_SETTERS = [f"{build}openblas_set_num_threads{bits}" for build in ("scipy_", "") for bits in ("64_", "")]


def use_rays_thread_count() -> None:
    count = os.environ.get("OMP_NUM_THREADS", "")
    if sys.platform != "linux" or not count.isdigit() or int(count) < 2:
        return
    threads = min(int(count), len(os.sched_getaffinity(0)))
    torch = sys.modules.get("torch")
    if torch and "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    if "OPENBLAS_NUM_THREADS" not in os.environ:
        _set_openblas_threads(threads)


def _set_openblas_threads(threads: int) -> None:
    mapped_files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in mapped_files:
        if "openblas" in os.path.basename(path) and os.path.isfile(path):
            library = ctypes.CDLL(path)
            for name in _OPENBLAS_SETTERS:
                if hasattr(library, name):
                    getattr(library, name)(threads)
