"""The Compose stack as plain processes on loopback, from its own settings, with one environment for each image."""

import json
import secrets
import subprocess
from contextlib import suppress

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError

from airflow_provider_xtrain.cli.local_airflow import LocalAirflow
from airflow_provider_xtrain.launch.clusters.processes import Service, free_ports
from airflow_provider_xtrain.launch.jobs import UnreachableError
from tests.deploy import environments
from tests.deploy.stack import Stack, compose_config
from tests.support.nodes import GrowingRay
from tests.support.postgres import Postgres
from tests.support.s3 import find_weed
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(1800)  # the first run installs both environments

PASSWORD = secrets.token_hex(8)
TOKEN = secrets.token_hex(16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The working folder of every process, so that none imports the package from the checkout."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("stack")
        patch.chdir(folder)
        patch.delenv("PYTHONPATH", raising=False)
        yield folder


@pytest.fixture(scope="module")
def stack():
    return Stack(compose_config(AIRFLOW_ADMIN_PASSWORD=PASSWORD, RAY_AUTH_TOKEN=TOKEN))


@pytest.fixture(scope="module")
def airflow_python():
    return environments.airflow_python()


@pytest.fixture(scope="module")
def ray_python():
    return environments.ray_python()


@pytest.fixture(scope="module")
def postgres(stack, folder):
    given = stack.environment("postgres")
    with Postgres(folder, given["POSTGRES_USER"], given["POSTGRES_PASSWORD"], given["POSTGRES_DB"]) as server:
        stack.moves["postgres:5432"] = f"127.0.0.1:{server.port}"
        yield server


@pytest.fixture(scope="module")
def seaweedfs(stack, folder):
    """Its endpoint."""
    assert find_weed(), "Install conda-forge's package `seaweedfs`."
    identities, ports = folder / "identities.json", free_ports(8)
    identities.write_text(stack.config["configs"]["s3-identities"]["content"])
    (folder / "s3").mkdir()
    stack.moves |= dict.fromkeys(("seaweedfs:8333", "127.0.0.1:8333"), f"127.0.0.1:{ports[0]}")
    stack.moves |= {"=/data": f"={folder / 's3'}", "/etc/seaweedfs/identities.json": identities}
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    command = [find_weed(), *stack.command("seaweedfs")[1:], *map("-{}={}".format, names, ports)]
    service = Service(command, stack.environment("seaweedfs"), folder / "seaweedfs.log")
    try:
        service.wait_until(lambda: answers(stack.health_check("seaweedfs")[-1]))
        yield f"http://127.0.0.1:{ports[0]}"
    finally:
        service.stop(grace=0)


@pytest.fixture(scope="module")
def ray(stack, folder, seaweedfs, ray_python):
    """Not started yet."""
    ray = GrowingRay(folder / "ray", resources(stack, "ray-head"), stack.environment("ray-head"), ray_python)
    stack.moves |= dict.fromkeys(("ray-head:8265", "127.0.0.1:8265"), ray.address.removeprefix("http://"))
    stack.moves[TOKEN] = ray.token
    return ray


@pytest.fixture(scope="module")
def airflow(stack, folder, postgres, seaweedfs, ray, airflow_python):
    airflow = LocalAirflow(folder / "airflow", environments.ROOT / "dags", python=airflow_python)
    airflow.home.mkdir()
    names = ("localhost:8080", "127.0.0.1:8080", "airflow-api-server:8080")
    stack.moves |= dict.fromkeys(names, airflow.url.removeprefix("http://"))
    stack.moves |= {
        "/var/lib/airflow": airflow.home,
        "/opt/xtrain/dags": environments.ROOT / "dags",
        "/opt/xtrain": environments.ROOT / "docker",
    }
    own = {
        "HOME": str(folder),
        "AIRFLOW_HOME": str(airflow.home),
        "AIRFLOW__API__PORT": str(httpx.URL(airflow.url).port),
    }
    for _ in ("the first start", "a later one"):
        environment = stack.environment("airflow-prepare", airflow_python) | own
        subprocess.run(stack.command("airflow-prepare"), env=environment, check=True)
    airflow.env = stack.environment("airflow-scheduler", airflow_python) | own
    with airflow:
        login = airflow.http.post("/auth/token", json={"username": "admin", "password": PASSWORD})
        airflow.http.headers["Authorization"] = f"Bearer {login.raise_for_status().json()['access_token']}"
        yield airflow


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success
    return False


def resources(stack, name):
    """LocalRay chooses addresses and ports itself."""
    return [option for option in stack.command(name) if option.startswith("--num-")]


def s3_client(environment):
    return boto3.client(
        "s3",
        endpoint_url=environment["AWS_ENDPOINT_URL_S3"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
    )


def installed(python):
    code = "import sys, importlib.util as u; print(*filter(u.find_spec, sys.argv[1:]))"
    names = ["airflow", "airflow_provider_xtrain", "ray", "torch"]
    return subprocess.check_output([python, "-c", code, *names], text=True).split()


def test_neither_environment_has_the_packages_of_the_other(folder, airflow_python, ray_python):
    assert installed(airflow_python) == ["airflow", "airflow_provider_xtrain"]
    assert installed(ray_python) == ["ray", "torch"]


@pytest.mark.parametrize("name", ["api-server", "scheduler", "dag-processor", "triggerer"])
def test_airflow_passes_its_health_checks(stack, airflow, name):
    wait_for(lambda: subprocess.run(stack.health_check(f"airflow-{name}"), env=airflow.env).returncode == 0)


def test_airflow_finds_the_example_and_asks_for_a_login(airflow):
    wait_for(lambda: airflow.http.get("/api/v2/dags/digits").is_success)
    assert airflow.api("GET", "importErrors")["import_errors"] == []
    assert httpx.get(f"{airflow.url}/api/v2/dags", trust_env=False).status_code == 401


def test_the_bucket_takes_the_keys_of_both_sides_and_no_others(stack, seaweedfs, airflow):
    s3_client(stack.environment("ray-worker")).put_object(Bucket="xtrain", Key="hello", Body=b"hello")
    read = "from airflow_provider_xtrain.hooks import access; print(access('aws_default').open('s3://xtrain').read('hello'))"
    assert "b'hello'" in subprocess.check_output(["python", "-c", read], env=airflow.env, text=True)
    assert httpx.get(f"{seaweedfs}/xtrain/hello", trust_env=False).status_code == 403
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        s3_client(stack.environment("ray-worker") | {"AWS_SECRET_ACCESS_KEY": "wrong"}).list_objects_v2(Bucket="xtrain")


def test_the_example_fails_once_and_resumes_on_the_cluster(stack, airflow, ray, airflow_python):
    def has_workers():
        with suppress(UnreachableError):
            return ray.jobs.resources().get("CPU")

    def xtrain(*arguments):
        environment = stack.environment("xtrain", airflow_python) | {"HOME": airflow.env["HOME"]}
        done = subprocess.run([*stack.command("xtrain"), *arguments, "--json"], env=environment, capture_output=True)
        assert done.returncode == 0, done
        return json.loads(done.stdout)

    with ray:
        ray.add_node(*resources(stack, "ray-worker"))
        wait_for(has_workers)
        subprocess.run(stack.health_check("ray-head"), env=ray.environment(), check=True)
        assert {check["status"] for check in xtrain("check")["checks"]} == {"ok"}

        path = f"dags/digits/dagRuns/{airflow.trigger('digits', {'epochs': 4, 'fail_once_at_epoch': 3})}"
        wait_for(lambda: airflow.api("GET", path)["state"] in ("success", "failed"), timeout=900, every=1)

    assert airflow.api("GET", path)["state"] == "success", f"See the logs in {airflow.home}"
    result = airflow.api("GET", f"{path}/taskInstances/train/xcomEntries/return_value")["value"]
    assert result["run_uri"].startswith("s3://xtrain/runs/digits/")
    assert result["metrics"]["accuracy"] > 0.8
    assert [attempt["cause"] for attempt in xtrain("show", result["run_uri"])["attempts"]] == ["user_error", "finished"]
    task = {"run_id": path.rpartition("/")[2], "task_id": "train"}
    assert airflow.http.get("/xtrain/api/dags/digits/training", params=task).json()["run"]["status"] == "finished"
    assert xtrain("verify", result["run_uri"])["sound"]
