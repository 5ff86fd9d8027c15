"""`xtrain demo`: a real Airflow and a real Ray on this machine, training an example that fails once and resumes."""

import argparse
import json
import os
import signal
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from ..launch.clusters.local_ray import LocalRay
from ..run.arguments.location import clean_uri, task_uri
from ..run.errors import InputError, XTrainError
from ..run.history.chunks import Chunks
from ..run.journal.folder import Run
from ..run.logs import ignoring
from ..run.store import Access
from .local_airflow import LocalAirflow

DAG_ID, TASK_ID = "digits", "train"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit", action="store_true", help="exit when the example is done, instead of staying up")
    parser.add_argument(
        "--storage",
        metavar="URI",
        help="keep runs in s3://bucket/prefix, reached through the usual AWS_* variables (default: a local folder)",
    )
    parser.add_argument("--home", type=Path, metavar="DIR", help="keep Airflow's files here (default: removed at exit)")


def run(options: argparse.Namespace) -> int:
    if missing := [name for name in ("ray", "torch", "sklearn") if find_spec(name) is None]:
        raise InputError(f"The demo needs {', '.join(missing)}. Install this package with its extra [demo].")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    finished = False
    with ignoring(KeyboardInterrupt), ExitStack() as stack:
        home = options.home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-demo-")))
        storage = clean_uri(options.storage or home.resolve() / "runs")
        Access(outage_timeout=5).open(storage).names()
        try:
            airflow, ray = _start(stack, home.resolve(), storage)
            _train(airflow, storage)
            finished = True
            if not options.exit:
                print(f"\nAirflow stays up at {airflow.url}, and needs no login. Ctrl-C ends it all.")
                print(f"Ray's dashboard is at {ray.address}. It asks for this token: {ray.token}", flush=True)
                signal.pause()
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a second signal must not end the clean-up
                signal.signal(number, signal.SIG_IGN)
            print("Stopping Airflow and Ray.", flush=True)
    return 0 if finished else 130


def example_dags() -> Path:
    package = Path(__file__).parent.parent
    return next(filter(Path.is_dir, (package / "example_dags", package.parent / "dags")))


def _start(stack: ExitStack, home: Path, storage: str) -> tuple[LocalAirflow, LocalRay]:
    print("Starting Ray and Airflow on this machine.", flush=True)
    ray = stack.enter_context(LocalRay(home / "ray", [f"--num-cpus={max(os.cpu_count() or 1, 4)}"]))
    connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
    env = {"AIRFLOW_CONN_XTRAIN_DEFAULT": json.dumps(connection), "AIRFLOW__XTRAIN__STORAGE": storage}
    return stack.enter_context(LocalAirflow(home / "airflow", example_dags(), env)), ray


def _train(airflow: LocalAirflow, storage: str) -> None:
    run_id = airflow.trigger(DAG_ID, {"fail_once_at_epoch": 5})
    page = f"{airflow.url}/dags/{DAG_ID}/runs/{run_id}/tasks/{TASK_ID}"
    print(f"Triggered the DAG {DAG_ID!r}, told to fail once at epoch 5. Watch it at {page}", flush=True)
    progress = _Progress(Run.newest(task_uri(storage, DAG_ID, run_id, TASK_ID), Access()))
    path = f"dags/{DAG_ID}/dagRuns/{run_id}"
    while (state := airflow.api("GET", path)["state"]) not in ("success", "failed"):
        progress.show()
        time.sleep(1)
    progress.show()
    if state == "failed":
        logs = sorted((airflow.home / "logs").glob(f"dag_id={DAG_ID}/run_id={run_id}/*/*.log"), key=os.path.getmtime)
        raise XTrainError(f"The example failed. Its last log ends:\n{logs[-1].read_text()[-3000:] if logs else ''}")
    result = airflow.api("GET", f"{path}/taskInstances/{TASK_ID}/xcomEntries/return_value")["value"]
    print(f"\nFinal accuracy: {result['metrics']['accuracy']:.1%}, after {result['attempt_count']} attempts.")
    print(f"Best checkpoint: {result['best_checkpoint']}\nThe task in Airflow's UI: {page}", flush=True)


class _Progress:
    """Prints our own lines from each attempt's log, and how the attempt ended."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._attempt = 1
        self._chunk: int | None = None

    def show(self) -> None:
        for attempt in self._run.journal.read().attempts[self._attempt - 1 :]:
            if self._chunk is None:
                print(f"\nAttempt {attempt.number} (Airflow's try {attempt.try_number}) is starting.", flush=True)
                self._chunk = 0
            for number, data in Chunks(self._run.store, attempt.number, "log").after(self._chunk):
                self._chunk = number
                for line in data.decode(errors="replace").splitlines():
                    if line.startswith("[xtrain] "):
                        print(" ", line.removeprefix("[xtrain] "), flush=True)
            if attempt.outcome:
                print(f"Attempt {attempt.number}: {attempt.outcome.headline()}.", flush=True)
                self._attempt, self._chunk = self._attempt + 1, None
