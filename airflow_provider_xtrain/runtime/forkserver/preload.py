"""The fork server's imports: whether it is safe to fork after them, and what each worker must set again."""

import gc
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...run.logs import ignoring

_DURING_IMPORTS = {
    # No library may start threads. `use_rays_thread_count` gives a worker its own count.
    "OMP_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # else `torch.cuda.is_available()` initialises CUDA
}
_MAY_DIFFER = ("AWS_", "PL_DISABLE_FORK", "RAY_JOB_ID")
"""Tune sets the first two for its trials, and a Ray program has a job id of its own. No import reads these."""


class Preloaded:
    def __init__(self, modules: Sequence[str]) -> None:
        self._variables = dict(os.environ)
        temporary = {name: value for name, value in _DURING_IMPORTS.items() if name not in os.environ}
        os.environ.update(temporary)
        gc.disable()
        self.problem = _import_all(modules) or _why_unsafe()
        """Why no worker may be forked from this process."""
        gc.freeze()  # a collection would write to every object, and so copy each page in each worker
        gc.enable()
        for name in temporary:
            del os.environ[name]

    def mismatch(self, python: str, variables: Mapping[str, str]) -> str | None:
        """Why this worker's own imports might give another result."""
        if python != sys.executable:
            return f"it runs {python}, and the fork server {sys.executable}"
        names = sorted(name for name in self._differing(variables) if not name.startswith(_MAY_DIFFER))
        return f"it has other values of {', '.join(names)} than the job" if names else None

    def adopt(self, variables: Mapping[str, str]) -> None:
        """Call this in a new worker. It sets the variables, and seeds the generators that a fork does not."""
        for name in self._differing(variables):
            if name in variables:
                os.environ[name] = variables[name]
            else:
                os.environ.pop(name, None)
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random:
            numpy_random.seed()
        torch = sys.modules.get("torch")
        if torch:
            torch.default_generator.seed()

    def _differing(self, variables: Mapping[str, str]) -> set[str]:
        return {name for name, _ in variables.items() ^ self._variables.items()}


def _import_all(modules: Sequence[str]) -> str | None:
    for module in modules:
        try:
            with ignoring(ModuleNotFoundError):  # a worker that needs the module raises the error itself
                importlib.import_module(module)
        except Exception as error:
            return f"importing {module} raised {error!r}"
    return None


def _why_unsafe() -> str | None:
    torch = sys.modules.get("torch")
    if (torch and torch.cuda.is_initialized()) or any(path.startswith("/dev/nvidia") for path in _open_files()):
        return "an import has initialised CUDA"
    # These forks come before the count of threads, because OpenBLAS ends its own before any fork.
    if _id_in_a_child() == _id_in_a_child():
        return "an import has seeded Ray's random ids, so tasks of two workers would get the same"
    threads = list(Path("/proc/self/task").iterdir())
    if len(threads) > 1:
        names = sorted({(thread / "comm").read_text().strip() for thread in threads})
        return f"an import has started threads ({', '.join(names)})"
    for name, module in list(sys.modules.items()):
        if "working_dir_files" in (getattr(module, "__dict__", {}).get("__file__") or ""):
            return f"a library imports {name}, which is in code_dir"
    return None


def _id_in_a_child() -> bytes:
    """An id that a forked process draws from the generator in Ray's C++ core, which cannot be seeded again."""
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            ray = sys.modules.get("ray")
            os.write(write_end, ray.NodeID.from_random().binary() if ray else os.urandom(16))
        finally:
            os._exit(0)
    os.close(write_end)
    os.waitpid(child, 0)
    with open(read_end, "rb") as pipe:
        return pipe.read()


def _open_files() -> list[str]:
    paths = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with ignoring(OSError):  # the descriptor of the listing itself is closed by now
            paths.append(os.readlink(descriptor))
    return paths
