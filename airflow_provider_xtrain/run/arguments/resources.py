"""What a training, or one trial of a sweep, asks of the cluster."""

from collections.abc import Mapping

from .spec import Spec


def resource_demand(spec: Spec) -> tuple[int, dict[str, float]]:
    """The fewest processes that it can start with, and what each needs."""
    if spec.num_workers is None:
        asked = spec.sweep.resources_per_trial if spec.sweep else None
        each = {"CPU": 1.0, **({"GPU": 1.0} if spec.use_gpu else {}), **(asked or {})}
        return 1, {name: amount for name, amount in each.items() if amount}
    count = spec.num_workers if isinstance(spec.num_workers, int) else spec.num_workers[0]
    default = {"GPU": 1.0} if spec.use_gpu else {"CPU": 1.0}  # as in Ray's ScalingConfig
    return count, {name: amount for name, amount in {**default, **(spec.resources_per_worker or {})}.items() if amount}


def how_many_fit(spec: Spec, cluster: Mapping[str, float]) -> int:
    count, each = resource_demand(spec)
    return min(int(cluster.get(name, 0) / (count * amount) + 1e-6) for name, amount in each.items())
