"""A Ray cluster, as the launcher and the watcher need it."""

from typing import Protocol

from ..jobs import Job, Jobs


class ClusterProvider(Protocol):
    def connect(self) -> Jobs:
        """Its Jobs API. An embedded Ray starts here."""

    def find(self, job_id: str) -> Job | None:
        """The job, or None if the cluster has none by that id. Raises `UnreachableError`. Starts nothing."""
