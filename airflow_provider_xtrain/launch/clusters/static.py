"""A cluster that is already running, and stays up after the task."""

from dataclasses import dataclass

from ..jobs import Job, Jobs


@dataclass(frozen=True)
class StaticCluster:
    jobs: Jobs

    def connect(self) -> Jobs:
        return self.jobs

    def find(self, job_id: str) -> Job | None:
        return self.jobs.find(job_id)
