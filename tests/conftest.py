"""Keeps every test on loopback and out of the user's home, and shares the servers."""

import os
import tempfile
import uuid

import pytest

for name in [name for name in os.environ if name.startswith(("AWS_", "AIRFLOW", "KUBE", "RAY_"))]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="xtrain-tests-")
os.environ.update(
    AIRFLOW_HOME=_home.name,
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # nothing listens here: S3 works only where a test has pointed at it
    GLOO_SOCKET_IFNAME="lo",
    KUBECONFIG=os.devnull,
    RAY_worker_niceness="0",  # else Airflow's processes starve the workers on a small machine
)


def pytest_terminal_summary(terminalreporter):
    from tests.support.s3 import find_weed

    if not find_weed():
        terminalreporter.write_line("SeaweedFS (weed) was not found, so S3 tests used moto's server instead.")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.s3 import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_uri(s3):
    """An empty prefix. Reach it with `s3.access()`."""
    return f"s3://{s3.bucket}/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def cluster_python(tmp_path_factory):
    from tests.support.environments import python_without

    absent = ("airflow", "apache_airflow", "xtrain", "httpx", "pathspec", "pendulum")
    return python_without(tmp_path_factory.mktemp("cluster-env"), absent)


@pytest.fixture(scope="session")
def ray(tmp_path_factory, cluster_python):
    """One cluster for the whole run. It has neither Airflow nor this package, and only logical GPUs."""
    from tests.support.nodes import GrowingRay

    options = ["--num-cpus=4", "--num-gpus=2", '--resources={"licence": 2}']
    with GrowingRay(tmp_path_factory.mktemp("ray"), options, python=cluster_python) as cluster:
        yield cluster


@pytest.fixture
def training(ray, s3, s3_uri, tmp_path):
    """Makes task instances that keep their runs in S3. The cluster learns of the endpoint from the job alone."""
    from tests.support.trainings import Training

    made = []

    def make(**arguments):
        name, variables = f"task-{len(made)}", {"AWS_ENDPOINT_URL_S3": s3.endpoint}
        arguments = {"entrypoint": "counting:train", **arguments}
        made.append(Training(ray, f"{s3_uri}/{name}", s3.access(), tmp_path / name, variables, **arguments))
        return made[-1]

    yield make
    for task in made:
        task.abandon()


@pytest.fixture
def sweep(training):
    defaults = {"entrypoint": "sweeping:function", "metric": "loss"}
    return lambda **arguments: training(sweep=True, **defaults | arguments)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, ray, s3):
    from tests.support.deployment import Deployment

    with Deployment(tmp_path_factory.mktemp("airflow"), ray, s3) as deployment:
        yield deployment


@pytest.fixture
def held(airflow, tmp_path):
    """Starts runs that commit step 1 and then wait."""
    from tests.support.trainings import Trace

    def start(*dag_ids):
        runs = []
        for dag_id in dag_ids:
            trace = Trace(tmp_path / dag_id)
            runs.append(airflow.run(dag_id, config={"trace": str(trace.folder), "steps": 2, "wait_after": [1]}))
            runs[-1].trace = trace
        for run in runs:
            run.until(lambda run=run: run.trace.events("waiting"))
        return runs

    return start
