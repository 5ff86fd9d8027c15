"""A Ray cluster, as the launcher and the watcher need it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from .jobs import Job, Jobs


class Cluster(Protocol):
    def connect(self) -> Jobs:
        """Its Jobs API. An embedded Ray starts here."""

    def find(self, job_id: str) -> Job | None:
        """The job, or None if the cluster has none by that id. Raises `UnreachableError`. Starts nothing."""


@dataclass(frozen=True)
class Remote:
    jobs: Jobs

    def connect(self) -> Jobs:
        return self.jobs

    def find(self, job_id: str) -> Job | None:
        return self.jobs.find(job_id)
