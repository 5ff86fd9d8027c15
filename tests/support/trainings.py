"""Tries on a real cluster, through the supervisor that the operator uses, without Airflow."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil

from airflow_provider_xtrain.launch.bundle import code_package
from airflow_provider_xtrain.launch.clusters.kuberay.ray_cluster import ray_cluster_of
from airflow_provider_xtrain.launch.clusters.static import StaticCluster
from airflow_provider_xtrain.launch.request import JobRequest
from airflow_provider_xtrain.launch.supervisor import Supervisor
from airflow_provider_xtrain.run.arguments.parsing import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.run.decisions.decide import Try
from airflow_provider_xtrain.run.decisions.result import deliver, failure_of
from airflow_provider_xtrain.run.errors import XTrainError
from airflow_provider_xtrain.run.journal.folder import Run
from tests.support.waiting import wait_for

NO_TORCH = "ray.train.data_parallel_trainer:DataParallelTrainer"
"""Starts in half the time, for tests in which torch plays no part."""

CODE = Path(__file__).parents[1] / "training"


class Trace:
    """What the training code itself wrote down (tests/training/tracing.py), and the gates at which it waits."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def events(self, kind=None, **fields):
        path = self.folder / "trace.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted = {**({"kind": kind} if kind else {}), **fields}
        return [event for event in map(json.loads, lines) if wanted.items() <= event.items()]

    def steps(self, **fields):
        """Those that the last rank began. It is the one that misbehaves, so the others may be a step ahead."""
        return [event["step"] for event in self.events("step", is_last=True, **fields)]

    def open(self, gate):
        (self.folder / f"open-{gate}").touch()


class Training:
    """One task instance. Keyword arguments are the operator's, and a try may change them."""

    def __init__(self, ray, uri, access, folder, variables=None, sweep=False, **arguments):
        self.ray, self.uri, self.access, self.sweep = ray, uri, access, sweep
        self.trace = Trace(folder)
        self.variables = variables or {}
        self.arguments = arguments
        self.secrets = {}
        self.lines = []
        self.tries = self.clears = 0
        self.poll_interval = 0.3
        self.watcher = None

    @property
    def log(self):
        return "\n".join(self.lines)

    @property
    def run(self):
        return Run.newest(self.uri, self.access)

    @property
    def state(self):
        return self.run.journal.read()

    def start(self, deadline=None, **changes):
        self.arguments |= changes
        given = check_arguments(with_defaults(({"num_samples": 1} if self.sweep else {}) | self.arguments))
        if given["entrypoint"]:
            given["config"]["trace"] = str(self.trace.folder)
        spec = spec_of(given)
        request = JobRequest(
            spec,
            code_package(Path(given["code_dir"] or CODE)),
            None,
            given["runtime_env"],
            self.variables,
            read_secrets=lambda: self.secrets,
            ray_cluster=given["kuberay"] and ray_cluster_of(given["kuberay"], spec, self.trace.folder),
        )
        self.tries += 1
        this = Try(
            spec,
            request.fingerprint,
            self.tries,
            self.clears,
            on_change=given["on_change"],
            may_change=given["may_change"],
            deadline=deadline,
            on_finished=given["on_finished"],
        )
        self._supervisor = Supervisor(self.run, self.cluster(), self._log_line)
        watch = self._supervisor.launch(request, this, self.poll_interval)
        self.attempt = watch and self._supervisor.run.journal.state.attempts[watch.attempt - 1]
        self.watcher = watch and self._supervisor.watch(replace(watch, outage_timeout=120))
        return self

    def cluster(self):
        return StaticCluster(self.ray.jobs)

    def cleared(self):
        """The next try is that of a clear, and not a retry."""
        self.clears += 1
        return self

    def until(self, condition, timeout=180):
        """Keep watching until the condition holds. The attempt must not end first."""

        def holds():
            ended = self.watcher.poll()
            value = condition()
            assert value or not ended, f"the attempt ended: {self.state.attempt.outcome}"
            return value

        return wait_for(holds, timeout, every=0.2)

    def finish(self, timeout=400):
        """The result, or the error that the task would raise."""
        if self.watcher:
            wait_for(self.watcher.poll, timeout, every=0.2)
        run = self._supervisor.run
        if run.journal.read().result is None:
            return failure_of(run.journal.state, self.attempt.number)
        return deliver(run, self.tries, self.clears)

    def succeed(self, **changes):
        result = self.start(**changes).finish()
        assert isinstance(result, dict), str(result)
        return result

    def fail(self, **changes):
        error = self.start(**changes).finish()
        assert isinstance(error, XTrainError), error
        return error

    def stored_checkpoints(self):
        """The folders that hold files, whatever the journal says."""
        return sorted({"/".join(name.split("/")[:4]) for name in self.run.store.files() if "/checkpoints/" in name})

    def process(self, role, attempt=None):
        """The `driver` or the `controller` of an attempt."""
        return next(iter(processes_of(self._supervisor.run.uri, attempt or self.attempt.number, role)), None)

    def kill(self, role):
        os.kill(self.process(role).pid, signal.SIGKILL)

    def abandon(self):
        """So that a failed test does not starve the next."""
        for attempt in self.state.attempts:
            for process in processes_of(self.run.uri, attempt.number, "driver"):
                process.kill()

    def _log_line(self, line):
        self.lines.append(line)
        print(line)


class ElsewhereNow:
    """The cluster as a retry would see it if it met another one: the old job is unknown."""

    def __init__(self, ray, job_id):
        self.jobs, self._real, self._job_id = self, ray.jobs, job_id

    def __getattr__(self, name):
        return getattr(self._real, name)

    def find(self, job_id):
        return None if job_id == self._job_id else self._real.find(job_id)


def processes_of(run_uri, attempt, role):
    mark = [f"airflow_provider_xtrain.runtime.{role}", run_uri, str(attempt)]
    return [process for process in psutil.process_iter(["cmdline"]) if (process.info["cmdline"] or [])[2:5] == mark]


def is_idle(ray):
    """No job runs, and no placement group holds anything."""
    reply = ray.jobs._ask("GET", "/api/v0/placement_groups?limit=10000").json()["data"]["result"]["result"]
    return not ray.jobs.any_live() and all(group["state"] == "REMOVED" for group in reply)
