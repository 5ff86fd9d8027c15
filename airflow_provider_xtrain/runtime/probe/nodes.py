"""Finds out what each node has installed, and whether it can use the storage."""

import platform
import uuid
from importlib import metadata

from ...run.errors import XTrainError
from ...run.store import Access
from ...run.values import Json

MARKER = "xtrain-probe: "
SAMPLE = "from-the-command"
PACKAGES = ("ray", "torch", "pyarrow", "boto3")
NODE_WAIT = 60.0


def try_storage(uri: str, outage_timeout: float) -> None:
    """Do all that a run does to its storage, in a folder of its own. Raises `XTrainError`."""
    name = uuid.uuid4().hex
    access = Access(outage_timeout=outage_timeout)
    store = access.open(f"{uri}/{name}")
    store.check_create_once()
    store.write("sample", b"sample")
    if "sample" not in store.names() or store.read("absent") is not None:
        raise XTrainError(f"{uri} does not list a file just written. Use a storage with consistent listings.")
    access.open(uri).delete(name)


def examine(uri: str | None) -> Json:
    """This node's versions, and any problem that it has with the storage at `uri`."""
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    return {"versions": versions, "storage_problem": uri and _storage_problem(uri)}


def _storage_problem(uri: str) -> str | None:
    try:
        if Access(outage_timeout=5).open(uri).read(SAMPLE) is None:
            return (
                "It cannot see the file that this command wrote. The storage must be the same place for Airflow "
                "and every Ray node: use S3, or a folder that all of them mount at this path."
            )
        try_storage(uri, outage_timeout=5)
    except XTrainError as error:
        return str(error)
    except Exception as error:  # a missing or old boto3, among others
        return f"{type(error).__name__}: {error}"
    return None


def examine_nodes(uri: str | None) -> list[Json]:
    """Examine every node, because each has its own image, mounts and credentials."""
    import ray

    from ..common.nodes import run_on_nodes

    ray.init(logging_level="WARNING")
    nodes = [node for node in ray.nodes() if node["Alive"]]
    answers = run_on_nodes(examine, [(node["NodeID"], (uri,)) for node in nodes], NODE_WAIT)
    reports = []
    for node, answer in zip(nodes, answers, strict=True):
        if not isinstance(answer, dict):
            answer = {"error": f"{type(answer).__name__}: {str(answer)[-500:]}"}
        reports.append({"node": node["NodeManagerAddress"], **answer})
    return reports
