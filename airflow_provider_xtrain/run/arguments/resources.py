"""What a training, or one trial of a sweep, asks of the cluster."""

from collections.abc import Mapping

from .spec import Spec


def resource_demand(spec: Spec) -> tuple[int, dict[str, float]]:
    """Returns the fewest processes that a training or a trial can start with, and what each process needs."""
    if spec.num_workers is None:
        count = 1
        default = {"CPU": 1.0, "GPU": 1.0} if spec.use_gpu else {"CPU": 1.0}
        asked = spec.sweep.resources_per_trial if spec.sweep else None
    else:
        count = spec.num_workers if isinstance(spec.num_workers, int) else spec.num_workers[0]
        default = {"GPU": 1.0} if spec.use_gpu else {"CPU": 1.0}  # as in Ray's ScalingConfig
        asked = spec.resources_per_worker
    per_process = default | (asked or {})
    return count, {name: amount for name, amount in per_process.items() if amount}


def how_many_fit(spec: Spec, cluster: Mapping[str, float]) -> int:
    count, per_process = resource_demand(spec)
    return min(int(cluster.get(name, 0) / (count * amount) + 1e-6) for name, amount in per_process.items())
