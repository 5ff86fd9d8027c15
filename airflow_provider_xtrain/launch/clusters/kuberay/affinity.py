"""The node affinity that keeps pods away from the Kubernetes nodes which a run has left out."""

from collections.abc import Collection
from copy import deepcopy

from ....run.journal.state import State
from ....run.values import Json

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def left_out_nodes(state: State) -> set[str]:
    """The names of the Kubernetes nodes that the run has left out, in any of its attempts."""
    names = {entry["node"].get("kubernetes_node") for entry in state.left_out_nodes}
    return {name for name in names if name}


def affinity_away_from(pod_spec: Json, avoided: Collection[str], forbidden: Collection[str] = ()) -> Json:
    """The pod's own affinity, with a preference against the `avoided` nodes and a ban on the `forbidden` ones."""
    affinity = deepcopy(pod_spec.get("affinity") or {})
    for_nodes = affinity.get("nodeAffinity") or {}
    preference = {"weight": 100, "preference": {"matchFields": _none_of(avoided)}}
    preferences = for_nodes.get(_PREFERRED) or []
    if preference not in preferences:
        for_nodes[_PREFERRED] = [*preferences, preference]
    if forbidden:
        terms = _required_terms(for_nodes) or [{}]
        for term in terms:  # a node needs to match only one term, so each gets the ban
            own_fields = term.get("matchFields") or []
            term["matchFields"] = own_fields + _none_of(forbidden)
        for_nodes[_REQUIRED] = {"nodeSelectorTerms": terms}
    return {**affinity, "nodeAffinity": for_nodes}


def forbids(pod_spec: Json, node: str) -> bool:
    """Whether the pod has the ban on this node that `affinity_away_from` writes."""
    for_nodes = pod_spec.get("affinity", {}).get("nodeAffinity", {})
    (ban,) = _none_of([node])
    return any(ban in term.get("matchFields", []) for term in _required_terms(for_nodes))


def _required_terms(node_affinity: Json) -> list[Json]:
    required = node_affinity.get(_REQUIRED) or {}
    return required.get("nodeSelectorTerms") or []


def _none_of(nodes: Collection[str]) -> list[Json]:
    """Kubernetes takes only one name in each of these rules. The label for the host name can differ from the name."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(nodes)]
