"""A training's inputs and output, for OpenLineage. Only that provider calls this, so it is installed."""

from typing import Any

from airflow.providers.openlineage.extractors import OperatorLineage
from openlineage.client.event_v2 import Dataset

from ..run.arguments.spec import Spec
from ..run.journal.folder import Run


def lineage_of(spec: Spec, run: Run | None) -> OperatorLineage[Dataset, Any]:
    """The training's datasets. `run` is the one that this try has read. Before that, only the arguments are known."""
    source = spec.resume_from_checkpoint
    outputs = []
    if run and run.journal.state.spec:
        state = run.journal.state
        source = state.source if state.kept() else run.journal.state.spec.resume_from_checkpoint
        model = (state.result or {}).get("best_checkpoint")
        if model:
            outputs.append(_dataset(run.uri_of(model)))
    uris = [*(dataset.get("uri") for dataset in spec.datasets.values()), *spec.inputs.values(), source]
    return OperatorLineage(inputs=[_dataset(uri) for uri in uris if uri], outputs=outputs)


def _dataset(uri: str) -> Dataset:
    """The dataset at a URI, named by OpenLineage's rules for object stores and local files."""
    if uri.startswith("/"):
        return Dataset("file", uri)
    scheme, _, rest = uri.partition("://")
    bucket, _, key = rest.partition("/")
    return Dataset(f"{scheme}://{bucket}", key or "/")
