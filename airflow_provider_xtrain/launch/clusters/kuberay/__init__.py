"""A Ray cluster for each attempt, which KubeRay makes from a RayJob.

Kubernetes' client is an optional extra. Manifests are made, and statuses are judged, without it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from ....run.errors import InputError

KUBECONFIG_ERRORS = (OSError, TypeError, ValueError, yaml.YAMLError)
"""What Kubernetes' client raises, besides its ConfigException, for a kubeconfig that it cannot use."""


@contextmanager
def importing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. To use kuberay, install airflow-provider-xtrain[kuberay] here.") from None


def own_namespace() -> str:
    """The namespace of the pod in which this process runs."""
    return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
