"""Keeps every test on loopback and out of the user's home, and shares the servers."""

import os
import tempfile
import uuid

import pytest

for name in [name for name in os.environ if name.startswith(("AWS_", "AIRFLOW", "RAY_"))]:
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
