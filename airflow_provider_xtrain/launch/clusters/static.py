"""A cluster that is already running, and stays up after the task."""

from dataclasses import dataclass

from ..jobs import Jobs
from .shared import SharedCluster


@dataclass(frozen=True)
class StaticCluster(SharedCluster):
    jobs: Jobs
    is_named = True

    def connect(self) -> Jobs:
        return self.jobs
