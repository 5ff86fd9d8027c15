"""Running the probe job, and judging what it reports of each node."""

import json
import re
import shlex
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ..launch.jobs import Jobs, retry_while_unreachable
from ..launch.request import JobRequest
from ..run.arguments.spec import Spec
from ..run.errors import XTrainError
from ..run.logs import ignoring
from ..run.values import Json
from ..runtime.probe import nodes as probe

_MODULE = "airflow_provider_xtrain.runtime.probe"
_OLDEST_BOTO3 = (1, 35, 10)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    """What was found and, unless all is well, how to fix it."""


def ask_nodes(jobs: Jobs, shared: str | None, variables: Mapping[str, str], timeout: float) -> list[Json]:
    """Run the probe job with a training's runtime environment, and return each node's report."""
    request = JobRequest(Spec(_MODULE), storage_variables=variables)
    job_id = f"xtrain-check-{uuid.uuid4().hex[:12]}"
    command = shlex.join(["exec", "python", "-m", _MODULE, *filter(None, [shared])])
    body = {**request.body("", 0, job_id), "entrypoint": command, "metadata": {}}
    give_up = time.monotonic() + timeout
    for package in request.packages:
        jobs.upload(package)
    try:
        outage_timeout = min(timeout, 30)
        retry_while_unreachable(lambda: jobs.submit(body), outage_timeout)
        while True:
            job = retry_while_unreachable(lambda: jobs.find(job_id), outage_timeout)
            if job is None or not job.live:
                break
            if time.monotonic() > give_up:
                raise XTrainError(
                    f"It was still {job.status} after {timeout:g} s. Look at {jobs.page(job_id)}, or raise --timeout."
                )
            time.sleep(0.25)
    except BaseException:
        with ignoring(XTrainError):
            jobs.stop(job_id)
        raise
    printed = jobs.logs(job_id) if job and job.status == "SUCCEEDED" else ""
    found = re.search(rf"^{probe.MARKER}(.*)$", printed, re.MULTILINE)
    if found:
        return list(json.loads(found[1]))
    why = job.message[-1500:].strip() if job else "The cluster has lost it."
    raise XTrainError(
        f"It gave no report. {why}\n"
        "The head needs `python` on its PATH, in version 3.10 or newer and with ray[default] installed."
    )


def judge_nodes(reports: list[Json], shared: str | None) -> Iterator[Finding]:
    """What is right and wrong with the nodes. Nodes with the same finding share one line."""
    nodes: dict[Finding, list[str]] = {}
    for report in reports:
        for finding in _judge(report, shared):
            nodes.setdefault(finding, []).append(report["node"])
    for finding, addresses in nodes.items():
        some = ", ".join(addresses[:3])
        if len(addresses) > 3:
            some += f" and {len(addresses) - 3} more"
        where = "" if len(addresses) == len(reports) else f"On {some}: "
        yield Finding(finding.name, finding.status, where + finding.detail)


def _judge(report: Json, shared: str | None) -> Iterator[Finding]:
    if "error" in report:
        yield Finding("packages", "failed", f"No task ran there. Look at the node's logs. {report['error']}")
        return
    yield _judge_versions(report["versions"], uses_s3=(shared or "").startswith("s3://"))
    name = "storage from the cluster"
    if shared is None:
        yield Finding(name, "skipped", "")
    elif report["storage_problem"]:
        problem = report["storage_problem"]
        storage = shared.rpartition("/")[0]
        detail = re.sub(rf"{re.escape(shared)}(/\w+)?", lambda _: storage, problem)
        if "did not answer" in problem:
            detail += " Nodes use the same S3 endpoint as this command, so all must be able to reach it."
        yield Finding(name, "failed", detail)
    else:
        yield Finding(name, "ok", "It is the same place, and takes all that a run needs.")


def _judge_versions(versions: Mapping[str, str | None], uses_s3: bool) -> Finding:
    found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    needs = [] if versions["pyarrow"] else ["pyarrow"]
    boto3_version = tuple(map(int, re.findall(r"\d+", versions["boto3"] or "")))
    if uses_s3 and boto3_version < _OLDEST_BOTO3:
        needs.append(f"boto3>={'.'.join(map(str, _OLDEST_BOTO3))}")
    if needs:
        return Finding("packages", "failed", f"{found}. Install {' and '.join(needs)} in the cluster's image.")
    if not versions["torch"]:
        return Finding("packages", "warning", f"{found}. Install torch, unless each task's runtime_env brings it.")
    return Finding("packages", "ok", found)
