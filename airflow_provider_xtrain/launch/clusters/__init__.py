"""The kinds of Ray cluster that a job can be sent to, and the interface that they share."""

from typing import Protocol

from ..jobs import Job, Jobs


class ClusterProvider(Protocol):
    def connect(self) -> Jobs:
        """Its Jobs API. An embedded Ray starts here."""

    def find(self, job_id: str) -> Job | None:
        """The job, or None if the cluster has none by that id. Raises `UnreachableError`. Starts nothing."""
