"""The package as users get it, away from the checkout. Its dependencies are linked in, to save the download."""

import os
import signal
import subprocess
import zipfile

import psutil
import pytest

from tests.support.docs import ROOT
from tests.support.environments import python_without


def test_the_wheel_holds_the_pages_assets_the_examples_and_py_typed(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assets = subprocess.check_output(["git", "ls-files", "airflow_provider_xtrain"], cwd=ROOT, text=True).split()

    assert set(assets) <= names
    assert {"airflow_provider_xtrain/py.typed", "airflow_provider_xtrain/example_dags/.airflowignore"} <= names


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_leaves_no_process(source, wheel, s3, s3_uri, tmp_path):
    """From the wheel it uses S3 and exits by itself. From git it uses a folder, and stays up until Ctrl-C."""
    python = python_without(tmp_path / "env", ["xtrain"])
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", requirement], check=True)
    options = ["--exit", "--storage", s3_uri] if source == "wheel" else []
    env = os.environ | {"AWS_ENDPOINT_URL": s3.endpoint}

    output, family = "", []
    command = [tmp_path / "env/bin/xtrain", "demo", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as demo:
        for line in demo.stdout:
            output += line
            if "Best checkpoint" in line or "Triggered" in line:
                family += psutil.Process(demo.pid).children(recursive=True)
            if "It asks for this token" in line:
                demo.send_signal(signal.SIGINT)

    assert demo.returncode == 0, output
    assert "verified the checkpoint of step 4" in output
    assert "after 2 attempts" in output
    assert len(family) > 10
    assert [process for process in family if process.is_running() and process.status() != "zombie"] == []


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits "ignore"
