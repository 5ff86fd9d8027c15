"""The manual stays true to the code."""

import inspect
import re
from pathlib import Path

import pytest

import airflow_provider_xtrain as xtrain
from airflow_provider_xtrain.operators.base import TrainingOperator
from tests.support.docs import ROOT, python_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        found = page.parent / target if target else page
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", found.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def dag_sources():
    blocks = [(page.name, block) for page in PAGES for block in python_blocks(page) if "with DAG(" in block]
    return blocks + [(file.name, file.read_text()) for file in sorted((ROOT / "dags").glob("*.py"))]


@pytest.mark.parametrize("source", [pytest.param(source, id=name) for name, source in dag_sources()])
def test_dags_in_the_docs_and_examples_build_and_serialize(source, tmp_path):
    from airflow.dag_processing.dagbag import DagBag
    from airflow.serialization.serialized_objects import DagSerialization

    (tmp_path / "dag.py").write_text(source)
    bag = DagBag(tmp_path)

    assert bag.import_errors == {}
    (dag,) = bag.dags.values()
    assert set(DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_ids) == set(dag.task_ids) != set()


@pytest.mark.parametrize(
    "kind", [TrainingOperator, xtrain.XTuneOperator, xtrain.XTrainRunSensor, xtrain.XTrainCheckpointSensor]
)
def test_the_reference_names_every_argument(kind):
    reference = (ROOT / "docs/reference.md").read_text()
    arguments = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}

    assert {name for name in arguments if f"`{name}`" not in reference} == set()


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in Path(xtrain.__file__).parent.rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("## By message")[2]

    assert [quote for quote in re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE) if quote not in source] == []
