"""A cluster that runs the jobs of many attempts, and is reached by Ray's Jobs API."""

import logging
import re
import uuid
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from ...run.journal.folder import Run
from ...run.journal.state import Attempt
from ...run.ray_versions import check_ray_version
from ..jobs import Job, Jobs, retry_while_unreachable
from ..request import JobRequest
from . import ClusterProvider, Destination

log = logging.getLogger(__name__)


class SharedCluster(ClusterProvider):
    is_named: ClassVar[bool]

    @abstractmethod
    def connect(self) -> Jobs:
        """The cluster's Jobs API. An embedded Ray starts here."""

    def find(self, run: Run, attempt: Attempt) -> Job | None:
        return self.connect().find(attempt.job_id)

    def stop(self, run: Run, attempt: Attempt) -> None:
        self.connect().stop(attempt.job_id)

    def prepare(self, run: Run, attempt: int, request: JobRequest) -> Destination:
        jobs = self.connect()
        timeout = run.access.outage_timeout
        version = retry_while_unreachable(jobs.version, timeout)
        warning = check_ray_version(version["ray_version"])
        if warning:
            log.warning("%s", warning)
        for package in request.packages:
            retry_while_unreachable(partial(jobs.upload, package), timeout)
        name = re.sub(r"[^A-Za-z0-9]+", "-", request.spec.program)[-40:].strip("-")
        return Destination(jobs.address, f"xtrain-{name}-{attempt}-{uuid.uuid4().hex[:12]}", self.is_named)

    def submit(self, run: Run, attempt: Attempt, request: JobRequest, secrets_pad: str, deadline: float | None) -> None:
        body = request.body(run.uri, attempt.number, attempt.job_id, secrets_pad)
        retry_while_unreachable(partial(self.connect().submit, body), run.access.outage_timeout)

    def page(self, attempt: Attempt) -> str:
        return self.connect().page(attempt.job_id)
