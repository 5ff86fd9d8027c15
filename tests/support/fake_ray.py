"""Ray's Jobs API on loopback, with its quirks. Jobs run nothing: a test sets their status."""

import json
import re

from tests.support.proxy import LoopbackServer


class FakeRay(LoopbackServer):
    def __init__(self, token=None, prefix="", tls=None):
        super().__init__(tls)
        self.token, self.prefix = token, prefix
        self.version = "2.61.0"
        self.first_status = "RUNNING"
        self.jobs, self.packages = {}, {}
        self.next_answers = []
        """`(status, body)` pairs, each given to one request in place of the real answer."""
        self.on_submit = None
        """Called with each new job's record. It may play the job, or return `(status, body)` to refuse it."""

    @property
    def address(self):
        return self.endpoint + self.prefix

    def live(self):
        return [name for name, job in self.jobs.items() if job["status"] in ("PENDING", "RUNNING")]

    def end(self, job_id, status="FAILED", message="", exit_code=1):
        self.jobs[job_id].update(status=status, message=message, driver_exit_code=exit_code)

    def restart_head(self):
        self.jobs, self.packages = {}, {}

    def answer(self, exchange):
        status, body = self.next_answers.pop(0) if self.next_answers else self._route(exchange)
        exchange.reply(status, (body if isinstance(body, str) else json.dumps(body)).encode())

    def _route(self, exchange):
        if not exchange.path.startswith(f"{self.prefix}/api/"):
            return 404, "404: Not Found"
        given = exchange.headers.get("Authorization")
        if bool(given) != bool(self.token):
            return 401, "Unauthorized"
        if given and given != f"Bearer {self.token}":
            return 403, "Forbidden: Invalid authentication token"
        request = f"{exchange.command} {exchange.path.removeprefix(self.prefix)}"
        if request == "GET /api/version":
            return 200, {"version": "4", "ray_version": self.version, "session_name": "session_1"}
        if request == "GET /api/jobs/":
            return 200, list(self.jobs.values())
        if request == "POST /api/jobs/":
            return self._submit(json.loads(exchange.body))
        found = re.fullmatch(r"(GET|PUT) /api/packages/gcs/(.+)", request)
        if found:
            if found[1] == "PUT":
                self.packages[found[2]] = exchange.body
            return (200, "") if found[2] in self.packages else (404, f"Package gcs://{found[2]} does not exist")
        found = re.fullmatch(r"GET /api/jobs/([^/]+)|POST /api/jobs/([^/]+)/stop", request)
        if found:
            job = self.jobs.get(found[1] or found[2])
            if job is None:
                return 404, f"Job {found[1] or found[2]} does not exist"
            return 200, job if found[1] else self._stop(job)
        return 404, "404: Not Found"

    def _submit(self, request):
        job_id = request["submission_id"]
        if job_id in self.jobs:
            return 500, f"ValueError: Job with submission_id {job_id} already exists. Please use a different one."
        job = {**request, "status": self.first_status, "message": None, "driver_exit_code": None}
        refusal = self.on_submit and self.on_submit(job)
        if refusal:
            return refusal
        self.jobs[job_id] = job
        return 200, {"job_id": job_id, "submission_id": job_id}

    def _stop(self, job):
        was = job["status"]
        if was == "RUNNING":  # for a pending job Ray answers true, and does nothing
            job["status"] = "STOPPED"
        return {"stopped": was in ("PENDING", "RUNNING")}
