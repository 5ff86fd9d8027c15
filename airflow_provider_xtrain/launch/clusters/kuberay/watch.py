"""Asks Kubernetes about one RayJob, with few requests."""

import time

from ....run.journal.folder import Run
from ....run.journal.state import Attempt
from ....run.leases.heartbeat import is_fresh, read_heartbeat
from ....run.values import Json
from ...jobs import Job
from .affinity import left_out_nodes
from .api import Namespace
from .moving import PodMover
from .pods import unready
from .status import RayJobStatus, stage_of

_PODS_EVERY = 5.0


class RayJobWatch:
    """Reads the RayJob at each call, its pods every few seconds, and events only when something is amiss."""

    def __init__(self, namespace: Namespace, run: Run, attempt: Attempt) -> None:
        self._namespace = namespace
        self._run = run
        self._attempt = attempt
        self._status = RayJobStatus()
        self._mover = PodMover(namespace, run.journal.state.claimed_spec.schedule_timeout)
        self._pod_names: set[str] = set()
        self._seen: tuple[Json, list[Json]] | None = None
        """The RayJob and its pods as last read, until `avoid_left_out_nodes` has acted on them."""
        self._last_job: Job | None = None
        self._last_version = ""
        self._looked_at = 0.0

    def job(self) -> Job | None:
        ray_job = self._namespace.ray_job(self._attempt.job_id)
        is_recent = time.monotonic() - self._looked_at < _PODS_EVERY
        while ray_job:
            version = ray_job["metadata"]["resourceVersion"]
            if version == self._last_version and is_recent:
                return self._last_job
            self._last_job = self._look_at(ray_job)
            self._last_version = version
            self._looked_at = time.monotonic()
            if self._last_job.live:
                return self._last_job
            # The pods were read later than the RayJob. If it has moved on since, they said nothing about that state.
            ray_job = self._namespace.ray_job(self._attempt.job_id)
            is_recent = True  # however long that request took
        return None

    def avoid_left_out_nodes(self) -> list[str]:
        if self._seen is None:
            return []
        ray_job, pods = self._seen
        self._seen = None
        if stage_of(ray_job) not in ("Initializing", "Running"):
            return []
        return self._mover.move(ray_job, pods, left_out_nodes(self._run.journal.state))

    def _look_at(self, ray_job: Json) -> Job:
        stage = stage_of(ray_job)
        cluster = ray_job.get("status", {}).get("rayClusterName")
        pods = self._namespace.pods(cluster) if cluster else []
        selectors = [f"involvedObject.name={pod['metadata']['name']}" for pod in unready(pods)[:2]]
        names = {pod["metadata"]["name"] for pod in pods}
        if cluster and (selectors or names != self._pod_names or not names):
            selectors += [f"involvedObject.name={cluster}", "reason=Evicted", "reason=Preempted"]
        if cluster and not pods:
            selectors.append(f"involvedObject.name={self._attempt.job_id}")
        events = []
        for selector in selectors:
            events += [{"reason": "", "message": "", **event} for event in self._namespace.events(selector)]
        self._pod_names = names
        self._seen = ray_job, pods
        heartbeat: Json = {}
        if stage != "Running":
            heartbeat = read_heartbeat(self._run.store, self._attempt.number)
        return self._status.job(ray_job, pods, events, bool(heartbeat), is_fresh(heartbeat))
