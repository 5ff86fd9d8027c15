"""Try a cluster and a storage as a training would use them, and say how to fix each failure.

It writes to the storage from here, asks the cluster for its version and resources, and submits
a short job that tries each node's packages and its access to the storage. It removes the files
it wrote. The exit code is 1 if a check failed.

With --kuberay it asks Kubernetes instead: for KubeRay's CRD, each permission, a dry run of the
RayJob, and the namespace's quota. It starts no pod.

example:
  RAY_AUTH_TOKEN=... xtrain check --ray-address head:8265 --storage s3://ml/runs
"""

import argparse
import uuid
from collections.abc import Iterator

from ..launch.jobs import Jobs, RefusedError, UnreachableError
from ..run.arguments.checks import seconds
from ..run.errors import InputError, StorageError, XTrainError
from ..run.logs import ignoring
from ..run.ray_versions import check_ray_version
from ..run.store import Access
from ..runtime.probe import nodes as probe
from . import clusters, locations, output
from .check_kuberay import check_kuberay
from .probing import Finding, ask_nodes, judge_nodes

_FOLDER = ".xtrain-check"
_OUTAGE_TIMEOUT = 2.0
_VERSIONED = (
    "The bucket is versioned, so deleting old checkpoints frees no space. Add this lifecycle rule: "
    '{{"Status": "Enabled", "Filter": {{"Prefix": "{prefix}"}}, '
    '"NoncurrentVersionExpiration": {{"NoncurrentDays": 1}}, '
    '"Expiration": {{"ExpiredObjectDeleteMarker": true}}}}'
)
_CLUSTER_CHECKS = ("cluster", "token", "ray version", "resources", "probe job")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage", metavar="URI", help=locations.STORAGE_HELP)
    parser.add_argument("--forward-credentials", action="store_true", help="send your AWS keys with the job")
    parser.add_argument("--timeout", default=180, metavar="SECONDS", help="how long the job may take (default: 180)")
    output.add_json(parser)
    clusters.add_arguments(parser)
    clusters.add_kuberay(parser, "try Kubernetes for a cluster like this")


def run(options: argparse.Namespace) -> int:
    options.timeout = seconds(options.timeout, "--timeout")
    if options.kuberay and options.ray_address:
        raise InputError("Give --kuberay or --ray-address, not both.")
    address = None if options.kuberay else clusters.choose_address(options.ray_address)
    storage = locations.choose_storage(options.storage, embedded=not (address or options.kuberay))
    name = f"{_FOLDER}-{uuid.uuid4().hex[:12]}"
    try:
        with output.working("Trying the storage"):
            findings = [_check_storage(storage, name)]
        shared = f"{storage}/{name}" if findings[0].status != "failed" else None
        with output.working("Trying the cluster"):
            if options.kuberay:
                findings += check_kuberay(storage, options)
            else:
                findings += _check_cluster(address, shared, options)
    finally:
        with ignoring(XTrainError):
            Access(outage_timeout=0).open(storage).delete(name)
    ok = all(finding.status != "failed" for finding in findings)
    if options.json:
        output.print_json({"ok": ok, "checks": list(map(vars, findings))})
    else:
        rows = [(finding.status, finding.name, finding.detail) for finding in findings]
        output.table(("Status", "Check", "Detail"), rows)
    return 0 if ok else 1


def _check_storage(storage: str, name: str) -> Finding:
    try:
        probe.try_storage(f"{storage}/{name}", _OUTAGE_TIMEOUT)
        store = Access(outage_timeout=_OUTAGE_TIMEOUT).open(f"{storage}/{name}")
        store.write(probe.SAMPLE, b"sample")
        if store.keeps_old_versions():
            prefix = "/".join(storage.split("/")[3:])
            return Finding("storage from here", "warning", _VERSIONED.format(prefix=prefix))
    except XTrainError as error:
        advice = "This command reaches S3 by AWS_ENDPOINT_URL, AWS_PROFILE and the other AWS_* variables: check them."
        if not storage.startswith("s3://"):
            advice = "Check the path and its free space." if isinstance(error, StorageError) else ""
        problem = str(error).replace(f"/{name}", "")
        return Finding("storage from here", "failed", f"{problem} {advice}".strip())
    return Finding("storage from here", "ok", f"{storage} takes reads, conditional writes, listings and deletes.")


def _check_cluster(address: str | None, shared: str | None, options: argparse.Namespace) -> Iterator[Finding]:
    """Run the checks in order and skip those after a failure, as each needs the ones before it."""
    done = 0
    try:
        for finding in _try_cluster(address, shared, options):
            done += 1
            yield finding
    except XTrainError as error:
        detail = str(error)
        if done == 0 and isinstance(error, UnreachableError):
            detail += "\nCheck the address, and that Ray was started with --dashboard-host=0.0.0.0."
        yield Finding(_CLUSTER_CHECKS[done], "failed", detail)
        yield from (Finding(name, "skipped", "") for name in _CLUSTER_CHECKS[done + 1 :])


def _try_cluster(address: str | None, shared: str | None, options: argparse.Namespace) -> Iterator[Finding]:
    jobs = clusters.open_cluster(address, options).connect()
    with ignoring(RefusedError):  # the cluster did answer, and the token check explains the refusal
        jobs.version()
    if address:
        yield Finding("cluster", "ok", f"{jobs.address} answers.")
    else:
        advice = "Airflow's connections are not read: pass --ray-address to try a cluster."
        yield Finding("cluster", "warning", f"The embedded Ray answers. {advice}")
    jobs.find("xtrain-check")  # the version may be open to all; this needs the token
    yield Finding("token", "ok", "The cluster accepts our requests.")
    version = jobs.version()["ray_version"]
    warning = check_ray_version(version)
    if warning:
        yield Finding("ray version", "warning", warning)
    else:
        yield Finding("ray version", "ok", f"Ray {version}")
    yield _check_resources(jobs)
    variables = clusters.storage_variables((shared or "").startswith("s3://"), options.forward_credentials)
    reports = ask_nodes(jobs, shared, variables, options.timeout)
    nodes = "node" if len(reports) == 1 else "nodes"
    yield Finding("probe job", "ok", f"It ran on {len(reports)} {nodes}.")
    yield from judge_nodes(reports, shared)


def _check_resources(jobs: Jobs) -> Finding:
    try:
        total = jobs.resources()
    except UnreachableError as error:  # a proxy may pass the Jobs API alone, and training needs no more
        return Finding("resources", "warning", str(error))
    detail = ", ".join(f"{total.get(name, 0):g} {name}" for name in ("CPU", "GPU"))
    if total.get("CPU"):
        return Finding("resources", "ok", detail)
    return Finding("resources", "warning", f"{detail}. Add a worker node, unless the cluster scales up by itself.")
