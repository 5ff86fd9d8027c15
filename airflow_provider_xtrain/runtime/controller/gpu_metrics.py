"""Reads the use and the memory of the workers' GPUs from the metrics that each Ray node exports."""

import re
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import ray

from ...run.logs import ignoring
from ...run.values import Json
from ..coordinator.client import CoordinatorClient
from ..coordinator.health import Health
from ..coordinator.messages import WorkerLocation

READ_EVERY = 30.0
MOST_GPUS_NAMED = 16
MOST_NODES_READ = 64
_GAUGE = re.compile(r'^ray_node_(gpus_utilization|gram_used)\{[^}]*\bGpuIndex="(\d+)"[^}]*\} (\S+)$', re.MULTILINE)


class GpuMetrics:
    def __init__(self, coordinator: CoordinatorClient) -> None:
        self._coordinator = coordinator
        self._read_at = 0.0

    def read_if_due(self, trials: Sequence[str]) -> None:
        if trials and time.monotonic() - self._read_at > READ_EVERY:
            self._read_at = time.monotonic()
            threading.Thread(target=self._read, args=(trials,), daemon=True, name="xtrain-gpus").start()

    def _read(self, trials: Sequence[str]) -> None:
        views = {trial: self._coordinator.call(Health.view, trial) for trial in trials}
        locations = {trial: view.locations for trial, view in views.items() if view}
        used = {location.node for ranks in locations.values() for location in ranks}
        nodes = [node for node in ray.nodes() if node["NodeID"] in used][:MOST_NODES_READ]
        node_ids = [node["NodeID"] for node in nodes]
        with ThreadPoolExecutor(8) as pool:
            pages = dict(zip(node_ids, pool.map(_metrics_page, nodes), strict=True))
        for trial, ranks in locations.items():
            self._coordinator.call(Health.record_gpus, trial, metrics_of(ranks, pages))


def metrics_of(locations: Sequence[WorkerLocation], pages: dict[str, str]) -> Json:
    """`pages` has each node's metrics, in Prometheus' text format."""
    gauges: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for node, page in pages.items():
        for name, index, value in _GAUGE.findall(page):
            gauges[node, index][name] = float(value)
    use = {}
    memory = {}
    for location in locations:
        for index in location.gpu_ids:
            gauge = gauges[location.node, index]
            if len(gauge) == 2:
                use[f"{location.host}:{index}"] = gauge["gpus_utilization"]
                memory[f"{location.host}:{index}"] = int(gauge["gram_used"]) << 20  # Ray gives MiB
    if len(use) > MOST_GPUS_NAMED:
        use = {"mean": fmean(use.values()), "min": min(use.values())}
        memory = {"max": max(memory.values())}
    metrics: Json = {f"gpu_use/{gpu}": value for gpu, value in use.items()}
    metrics |= {f"gpu_memory/{gpu}": value for gpu, value in memory.items()}
    return metrics


def _metrics_page(node: Json) -> str:
    address = node["NodeManagerAddress"]
    host = f"[{address}]" if ":" in address else address
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ignoring(OSError), without_proxy.open(f"http://{host}:{node['MetricsExportPort']}/metrics", timeout=5) as page:
        return str(page.read(), "utf-8", "replace")
    return ""
