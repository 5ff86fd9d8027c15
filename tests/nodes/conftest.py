import pytest

from tests.support.nodes import Nodes


@pytest.fixture(scope="package")
def several_nodes(tmp_path_factory, cluster_python):
    with Nodes(tmp_path_factory.mktemp("nodes"), cluster_python) as cluster:
        yield cluster


@pytest.fixture
def ray(several_nodes):
    """Each test begins with the head alone."""
    yield several_nodes
    for node in list(several_nodes.workers):
        service = several_nodes.workers.pop(node)
        several_nodes.nodes.remove(service)
        service.stop()
