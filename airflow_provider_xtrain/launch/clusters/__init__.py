"""The kinds of Ray cluster that a job can be sent to, and the interface that they share."""

# ruff: noqa: B027

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...run.journal.folder import Run
from ...run.journal.state import Attempt
from ..jobs import Job
from ..request import JobRequest


@dataclass(frozen=True)
class Destination:
    """Where an attempt's job will be. Its claim records this, and later tries find the job by it."""

    cluster: str
    job_id: str
    named_cluster: bool = True


class ClusterProvider(ABC):
    """Each method raises `UnreachableError` if the cluster does not answer.

    A step that a kind of cluster does not need does nothing.
    """

    is_per_attempt = False
    """Whether each attempt has a cluster of its own, which `clean_up` deletes."""

    @abstractmethod
    def prepare(self, run: Run, attempt: int, request: JobRequest) -> Destination:
        """Check that the job can be submitted, and upload its code. This comes before the claim."""

    def submit(self, run: Run, attempt: Attempt, request: JobRequest, secrets_pad: str, deadline: float | None) -> None:
        """Start a claimed attempt's job. `deadline` is when the try's `execution_timeout` passes, in Unix seconds."""

    def attach(self, run: Run, attempt: Attempt, request: JobRequest, deadline: float | None) -> None:
        """Let a later try take over a live job. The job itself takes its new deadline from the try's lease."""

    @abstractmethod
    def find(self, run: Run, attempt: Attempt) -> Job | None:
        """The attempt's job, or None if there is none. Starts nothing."""

    def avoid_left_out_nodes(self, run: Run, attempt: Attempt) -> list[str]:
        """Replace the pods that `find` has just seen on nodes which the run has left out. Returns lines for the log."""
        return []

    def stop(self, run: Run, attempt: Attempt) -> None:
        """Ask the job to commit what it is saving, and to end. Does not wait."""

    def clean_up(self, run: Run, attempt: Attempt) -> None:
        """Remove what was made for an attempt that has ended. Safe to repeat."""

    def page(self, attempt: Attempt) -> str:
        """The job's page in Ray's dashboard. Empty if no address of it is known."""
        return ""

    def describe(self, attempt: Attempt) -> str:
        """The job, for the task's log."""
        return f"Ray job {self.page(attempt)}"
