import compileall

import pytest

from tests.support.docs import ROOT
from tests.support.scripts import Task


@pytest.fixture(scope="session", autouse=True)
def _compiled_package():
    """These tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the package anew."""
    compileall.compile_dir(ROOT / "airflow_provider_xtrain", quiet=1)


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_CODE_DIR", str(tmp_path / "code"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("KILLED_FILE", str(tmp_path / "killed"))
    return Task(tmp_path)
