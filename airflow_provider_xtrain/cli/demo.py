"""`xtrain demo`: a real Airflow and a real Ray on this machine, training an example that fails once and resumes."""

import argparse
import json
import os
import signal
import tempfile
import time
from collections.abc import Callable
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
from ..run.values import Json
from .local_airflow import LocalAirflow

DAG_ID = "digits"
TASK_ID = "train"

FURTHER_EXAMPLES: list[tuple[str, str, Json]] = [
    ("A torchrun script that fails once", "digits_script", {"fail_at": 1900}),
    ("A Ray program: a search, then a training", "ray_program", {}),
    ("The first example at a lower learning rate", DAG_ID, {"lr": "0.0005"}),
    ("The first example at a higher learning rate", DAG_ID, {"lr": "0.03"}),
]
"""What the demo runs while it stays up: a description, the DAG's id, and the run's params."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit", action="store_true", help="exit after the first example, instead of staying up")
    parser.add_argument(
        "--storage",
        metavar="URI",
        help="keep runs in s3://bucket/prefix, reached through the usual AWS_* variables (default: a local folder)",
    )
    parser.add_argument("--home", type=Path, metavar="DIR", help="keep Airflow's files here (default: removed at exit)")


def run(options: argparse.Namespace) -> int:
    missing = [name for name in ("ray", "torch", "sklearn") if find_spec(name) is None]
    if missing:
        raise InputError(f"The demo needs {', '.join(missing)}. Install this package with its extra [demo].")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    finished = False
    with ignoring(KeyboardInterrupt), ExitStack() as stack:
        home = options.home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xtrain-demo-")))
        storage = clean_uri(options.storage or home.resolve() / "runs")
        Access(outage_timeout=5).open(storage).names()
        try:
            demo = _start(stack, home.resolve(), storage)
            demo.train()
            finished = True
            if not options.exit:
                demo.stay_up()
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a second signal must not end the clean-up
                signal.signal(number, signal.SIG_IGN)
            print("Stopping Airflow and Ray.", flush=True)
    return 0 if finished else 130


def example_dags() -> Path:
    package = Path(__file__).parent.parent
    return next(filter(Path.is_dir, (package / "example_dags", package.parent / "dags")))


def _start(stack: ExitStack, home: Path, storage: str) -> "Demo":
    print("Starting Ray and Airflow on this machine.", flush=True)
    ray = stack.enter_context(LocalRay(home / "ray", [f"--num-cpus={max(os.cpu_count() or 1, 4)}"]))
    connection = {"conn_type": "xtrain", "host": ray.address, "password": ray.token}
    env = {"AIRFLOW_CONN_XTRAIN_DEFAULT": json.dumps(connection), "AIRFLOW__XTRAIN__STORAGE": storage}
    airflow = stack.enter_context(LocalAirflow(home / "airflow", example_dags(), env))
    return Demo(airflow, ray, storage)


class Demo:
    def __init__(self, airflow: LocalAirflow, ray: LocalRay, storage: str) -> None:
        self._airflow = airflow
        self._ray = ray
        self._storage = storage

    def train(self) -> None:
        """Run the first example, and print its progress."""
        run_id = self._airflow.trigger(DAG_ID, {"fail_once_at_epoch": 5})
        tab = self._training_tab(DAG_ID, run_id)
        print(f"Triggered the DAG {DAG_ID!r}, told to fail once at epoch 5. Watch it at {tab}", flush=True)
        progress = _Progress(Run.newest(task_uri(self._storage, DAG_ID, run_id, TASK_ID), Access()))
        if self._wait_for(DAG_ID, run_id, progress.show) == "failed":
            logs = (self._airflow.home / "logs").glob(f"dag_id={DAG_ID}/run_id={run_id}/*/*.log")
            text = "".join(log.read_text() for log in sorted(logs, key=os.path.getmtime))
            raise XTrainError(f"The example failed. Its log ends:\n{text[-3000:]}")
        xcom = f"dags/{DAG_ID}/dagRuns/{run_id}/taskInstances/{TASK_ID}/xcomEntries/return_value"
        result = self._airflow.api("GET", xcom)["value"]
        print(f"\nFinal accuracy: {result['metrics']['accuracy']:.1%}, after {result['attempt_count']} attempts.")
        print(f"Best checkpoint: {result['best_checkpoint']}\nIts curves: {tab}", flush=True)

    def stay_up(self) -> None:
        """Run the further examples, one at a time as the cluster is small, and then wait for Ctrl-C."""
        print(f"\nAirflow stays up at {self._airflow.url}, and needs no login. Ctrl-C ends it all.")
        print(f"Ray's dashboard is at {self._ray.address}. It asks for this token: {self._ray.token}\n", flush=True)
        for description, dag_id, params in FURTHER_EXAMPLES:
            run_id = self._airflow.trigger(dag_id, params)
            print(f"{description}: {self._training_tab(dag_id, run_id)}", flush=True)
            if self._wait_for(dag_id, run_id) == "failed":
                print("  It failed. That page says why.", flush=True)
        print(f"Compare the runs: {self._airflow.url}/dags/{DAG_ID}/plugin/training-runs", flush=True)
        while True:
            self._require_ray()
            time.sleep(1)

    def _training_tab(self, dag_id: str, run_id: str) -> str:
        return f"{self._airflow.url}/dags/{dag_id}/runs/{run_id}/tasks/{TASK_ID}/plugin/training"

    def _wait_for(self, dag_id: str, run_id: str, show: Callable[[], None] = lambda: None) -> str:
        """Returns the state in which the DAG run ended."""
        while True:
            self._require_ray()
            state: str = self._airflow.api("GET", f"dags/{dag_id}/dagRuns/{run_id}")["state"]
            show()
            if state in ("success", "failed"):
                return state
            time.sleep(1)

    def _require_ray(self) -> None:
        """`ray start --block` exits as soon as one of Ray's own processes has died."""
        head = self._ray.nodes[0]
        if head.process.poll() is not None:
            log = head.log.read_text(errors="replace")
            raise XTrainError(f"The demo's Ray has died. Start the demo again. Ray's log ends:\n{log[-2000:]}")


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
                self._attempt += 1
                self._chunk = None
