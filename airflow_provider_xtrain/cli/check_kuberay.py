"""`xtrain check --kuberay`: the checks that a task makes before it creates its RayJob."""

import argparse
from pathlib import Path

from ..launch.assembly import job_request
from ..launch.clusters.kuberay import manifests
from ..launch.clusters.kuberay.ray_cluster import read_kuberay
from ..launch.settings_files import read_assignment
from ..run.arguments.kuberay_checks import kuberay
from ..run.arguments.spec import Spec, TaskOptions
from ..run.errors import XTrainError
from . import clusters
from .probing import Finding

_PASSED = {
    "crd": "{host} has KubeRay's CRD for RayJobs.",
    "permissions": "In the namespace {namespace}: {permissions}.",
    "dry run": "Kubernetes accepts the RayJob, with strict validation.",
    "quota": "No quota of the namespace is too small for a cluster with one worker, or for the manifest's.",
}


def check_kuberay(storage: str, options: argparse.Namespace) -> list[Finding]:
    """Run the checks in order and skip those after a failure, as each needs the ones before it."""
    assignment = read_assignment(f"kuberay={options.kuberay}", "--kuberay")
    given = kuberay(assignment["kuberay"], "--kuberay")
    given = read_kuberay(given, Path())
    spec = Spec("xtrain:check", use_gpu="gpus_per_pod" in given)
    variables = clusters.storage_variables(storage.startswith("s3://"), options.forward_credentials)
    request = job_request(spec, TaskOptions(kuberay=given), Path(), storage_variables=variables)
    assert request.ray_cluster is not None
    namespace = clusters.kuberay().namespace_of(request.ray_cluster)

    from ..launch.clusters.kuberay import preflight

    ray_job = manifests.ray_job(request, f"{storage}/check/gen-1", 1, manifests.new_name(spec, 1))
    permissions = ", ".join(map(" ".join, preflight.permissions_needed(options.forward_credentials)))
    findings: list[Finding] = []
    for name, check in preflight.checks_before(namespace, ray_job, options.forward_credentials).items():
        if any(finding.status == "failed" for finding in findings):
            findings.append(Finding(name, "skipped", ""))
            continue
        try:
            check()
        except XTrainError as error:
            findings.append(Finding(name, "failed", str(error)))
        else:
            detail = _PASSED[name].format(host=namespace.host, namespace=namespace.name, permissions=permissions)
            findings.append(Finding(name, "ok", detail))
    return findings
