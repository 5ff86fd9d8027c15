"""The manual stays true to the code."""

import inspect
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

import airflow_provider_xtrain as xtrain
from airflow_provider_xtrain import cli, hooks
from airflow_provider_xtrain.operators.base import TrainingOperator
from tests.support.docs import ROOT, blocks, run_block

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        found = page.parent / target if target else page
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", found.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_page_is_linked_from_the_readme():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", PAGES[0].read_text()))

    assert linked == {f"docs/{page.name}" for page in PAGES[1:]} != set()


def dag_sources():
    found = [(page.name, block) for page in PAGES for block in blocks(page) if "with DAG(" in block]
    assert len(found) >= 4
    return found + [(file.name, file.read_text()) for file in sorted((ROOT / "dags").glob("*.py"))]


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
    ("typed", "valid"), [("3e-4", True), ("0.003", True), (0.003, True), ("34", False), (34, False), ("0", False)]
)
def test_the_examples_form_takes_a_learning_rate_as_typed_and_bounds_it(typed, valid):
    from airflow.dag_processing.dagbag import DagBag

    schema = DagBag(ROOT / "dags/digits_dag.py").dags["digits"].params.get_param("lr").schema
    assert jsonschema.Draft7Validator(schema).is_valid(typed) is valid


def test_commands_in_the_docs_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh|bash") for line in block.splitlines()]
    commands = [shlex.split(line.partition("xtrain ")[2], comments=True) for line in lines if "xtrain " in line]

    assert len([cli._parse(words) for words in commands]) >= 9


def test_the_job_file_is_a_sweep(tmp_path, capsys):
    (tmp_path / "dags").symlink_to(ROOT / "dags")
    (tmp_path / "job.yaml").write_text(blocks("docs/cli.md", "yaml")[0])

    assert cli.main(["run", str(tmp_path / "job.yaml"), "--dry-run", "--json"]) == 0
    assert '"loguniform"' in capsys.readouterr().out


def test_the_deployment_settings_are_understood(monkeypatch):
    for line in blocks("docs/deployment.md", "bash")[0].splitlines():
        monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))

    assert hooks.XTrainHook().get_conn().address == "http://ray-head:8265"
    assert hooks.choose_storage(None, embedded=False) == "s3://ml/runs"
    assert json.loads(blocks("docs/deployment.md", "json")[0])["Statement"]
    assert yaml.safe_load(blocks("docs/deployment.md", "yaml")[0])["env"]


def test_the_reader_of_the_format_finds_the_newest_checkpoint():
    found = run_block("docs/format.md", 0, run_uri=ROOT / "tests/fixtures/format-1/gen-1")

    assert found["newest"] == "attempts/2/checkpoints/000005-a33cc1"


def test_the_tracking_code_is_what_the_frameworks_suite_runs():
    statements = blocks("docs/pipelines.md")[-1].partition("import mlflow\n\n")[2]

    assert statements
    assert statements in (ROOT / "tests/training/tracked.py").read_text()


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generator/generate.py")))


def test_the_generated_pages_are_current(generator):
    for page in generator.PAGES:
        assert page.read_text() == generator.current_text(page), "Run `make docs`."


def test_the_generator_refuses_an_argument_that_is_not_described_or_not_declared(generator):
    with pytest.raises(ValueError, match=r"add \['new'\], and remove \['old'\]"):
        generator.argument_tables({"Group": {"kept": "", "old": ""}}, {"kept": 1, "new": 2})


def test_the_signature_and_the_reference_open_with_the_same_six_arguments(generator):
    first_group = next(iter(generator.DESCRIPTIONS["operators"].values()))

    assert list(inspect.signature(TrainingOperator.__init__).parameters)[1:7] == list(first_group)


def test_the_site_builds_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path)]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert build.returncode == 0, build.stderr


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in Path(xtrain.__file__).parent.rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("## By message")[2]
    quotes = re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE)

    assert len(quotes) == table.count("\n|") - 2 >= 15
    assert [quote for quote in quotes if quote not in source] == []


def test_the_files_and_pages_that_the_code_and_the_guide_name_exist():
    package = Path(xtrain.__file__).parent
    pages = {name for file in package.rglob("*.py") for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    files = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/contributing.md").read_text()))

    assert len(pages) >= 3
    assert len(files) >= 15
    assert [name for name in pages | files if not (ROOT / name).exists() and not (package / name).exists()] == []


def test_the_examples_that_the_manual_names_exist():
    names = {name for page in PAGES for name in re.findall(r"`((?:dags|tests|docker)/[\w/.-]+)`", page.read_text())}
    written_by_the_reader = {"dags/line.py", "dags/training/fit_line.py", "dags/.airflowignore", "docker/.env"}

    assert len(names) >= 8
    assert [name for name in names - written_by_the_reader if not (ROOT / name).exists()] == []
