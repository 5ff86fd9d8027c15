"""One Ray and one S3 server, on which a workload runs through the provider or as a hand-written script."""

import json
import shlex
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from airflow_provider_xtrain.launch.bundle import code_package
from airflow_provider_xtrain.launch.clusters.local_ray import LocalRay
from airflow_provider_xtrain.run.errors import RunDeletedError
from tests.support.s3 import S3Server
from tests.support.trainings import Trace, Training, is_idle
from tests.support.waiting import wait_for

CODE = Path(__file__).with_name("code")
RAY_SCRIPT = "ray_script"
SIDES = ("ours", RAY_SCRIPT, "Ray's defaults", "Ray tuned")


@dataclass
class Submitted:
    trace: Trace
    at: float
    job_id: str


def _watch(task):
    with suppress(RunDeletedError):  # the measure is over
        task.watcher.wait()


class Rig(ExitStack):
    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-bench-")))
        (self.folder / "s3").mkdir()
        self.s3 = self.enter_context(S3Server(self.folder / "s3"))
        self.variables = {"AWS_ENDPOINT_URL_S3": self.s3.endpoint}
        return self

    @cached_property
    def ray(self):
        return self.enter_context(LocalRay(self.folder / "ray", ["--num-cpus=2"]))

    def job(self, side, function, trials=0):
        """Runs until it ends or is stopped. The provider's side is watched as a task would watch it."""
        if side == RAY_SCRIPT:
            return self._running(partial(self._as_ray_script, function, trials=trials))
        if side != "ours":
            return self._running(partial(self._by_hand, function, trials=trials, tuned=side == "Ray tuned"))
        sweep = {"search_space": {"x": {"uniform": [0, 1]}}, "num_samples": trials, "metric": "loss"}
        arguments = sweep if trials else {"num_workers": 2, "max_failures": 100}
        return self._running(partial(self._through_the_provider, entrypoint=f"workloads:{function}", **arguments))

    def script(self, *args, **arguments):
        def submit(storage, trace):
            words = [trace.folder, *args]
            return self._through_the_provider(storage, trace, script="script.py", args=words, **arguments)

        return self._running(submit)

    @contextmanager
    def _running(self, submit):
        name = uuid.uuid4().hex[:8]
        trace, storage = Trace(self.folder / name), f"s3://{self.s3.bucket}/{name}"
        wait_for(lambda: is_idle(self.ray))  # the first job's time must not include the start of Ray
        began = time.time()
        job_id = submit(storage, trace)
        try:
            yield Submitted(trace, began, job_id)
        finally:
            self.ray.jobs.stop(job_id)
            wait_for(lambda: is_idle(self.ray), every=0.5)
            self.s3.access().open(storage).delete("")

    def finish(self, job):
        ended = wait_for(lambda: (found := self.ray.jobs.find(job.job_id)).live is False and found, 3600, every=0.5)
        assert ended.status == "SUCCEEDED", ended.message

    def _through_the_provider(self, storage, trace, **arguments):
        task = Training(self.ray, storage, self.s3.access(), trace.folder, self.variables, "search_space" in arguments)
        task._log_line = task.lines.append
        task.poll_interval = 2
        task.start(code_dir=str(CODE), **arguments)
        threading.Thread(target=_watch, args=(task,), daemon=True).start()
        return task.attempt.job_id

    def _as_ray_script(self, function, storage, trace, trials):
        config = json.dumps({"trace": str(trace.folder), "async": False, "trials": trials})
        return self._through_the_provider(storage, trace, ray_script="by_hand.py", args=[function, storage, config])

    def _by_hand(self, function, storage, trace, trials, tuned):
        package, job_id = code_package(CODE), f"by-hand-{trace.folder.name}"
        config = json.dumps({"trace": str(trace.folder), "async": tuned, "trials": trials})
        polling = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"} if tuned else {}
        self.ray.jobs.upload(package)
        self.ray.jobs.submit(
            {
                "submission_id": job_id,
                "entrypoint": shlex.join(["python", "by_hand.py", function, storage, config]),
                "runtime_env": {"working_dir": package.uri, "env_vars": self.variables | polling},
            }
        )
        return job_id
