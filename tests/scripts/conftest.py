"""Two nodes, each with a scratch folder of its own, in the environment that `make test-frameworks` builds."""

import pytest

from tests.support.docs import ROOT
from tests.support.nodes import Nodes


@pytest.fixture(scope="session")
def ray(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes"), str(ROOT / ".venv-frameworks/bin/python")) as cluster:
        for _ in range(2):
            cluster.grow(tmpdir=tmp_path_factory.mktemp("tmp"), HF_HUB_OFFLINE="1")
        yield cluster
