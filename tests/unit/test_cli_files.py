"""What `xtrain run` makes of files and flags."""

import json
import subprocess
import sys

import pytest

from airflow_provider_xtrain.cli import COMMANDS, main

SAMPLES = {
    "yaml": 'entrypoint: train:main\nnum_workers: 2\nconfig:\n  lr: 1e-3\n  id: "007"\n  day: 2024-01-02\n'
    "  model:\n    name: café\n    sizes: [1, 2.5]\n    bias: true\n",
    "json": '{\n  "entrypoint": "train:main", "num_workers": 2,\n  "config": {"lr": 1e-3, "id": "007", '
    '"day": "2024-01-02",\n    "model": {"name": "café", "sizes": [1, 2.5], "bias": true}}\n}\n',
    "toml": 'entrypoint = "train:main"\nnum_workers = 2\n[config]\n  lr = 1e-3\n  id = "007"\n  day = 2024-01-02\n'
    '[config.model]\n  name = "café"\n  sizes = [1, 2.5]\n  bias = true\n',
}
CONFIG = {"lr": 0.001, "id": "007", "day": "2024-01-02", "model": {"name": "café", "sizes": [1, 2.5], "bias": True}}
SPELLINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "tab indents": lambda text: text.replace("  ", "\t").encode(),
    "tab separators": lambda text: text.replace(": ", ":\t").replace(", ", ",\t").replace("\n", "\t\n").encode(),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def understood(capsys):
    def run(*arguments):
        assert main(["run", *arguments, "--dry-run"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_every_format_and_spelling_gives_the_same_values(tmp_path, understood, kind, spelling):
    (tmp_path / f"job.{kind}").write_bytes(SPELLINGS[spelling](SAMPLES[kind]))
    arguments = understood(f"job.{kind}")
    assert (arguments["name"], arguments["num_workers"], arguments["config"]) == ("job", 2, CONFIG)


@pytest.mark.parametrize(
    ("written", "value"),
    [("1E5", 1e5), ("-.5", -0.5), ("1_000", 1000), ("010", "010"), ("1:30", "1:30"), ("no", False), ("'1e-3'", "1e-3")],
)
def test_values_read_the_same_in_yaml_and_in_a_flag(tmp_path, understood, written, value):
    (tmp_path / "config.yml").write_text(f"a: {written}")
    config = understood("train:main", "--config", "config.yml", "--set", f"b={written}")["config"]
    assert repr(config) == repr({"a": value, "b": value})


@pytest.mark.parametrize(
    "text", ["a:\n\t\n  -\t1\n  \t\n  - 2", "\t# mine\na:\n\t-\t1\n\t- 2\t# two", "a: [1,\n\t2]\n\t"]
)
def test_tabs_on_blank_lines_before_comments_and_after_dashes_are_fine(tmp_path, understood, text):
    (tmp_path / "config.yml").write_text(text)
    assert understood("train:main", "--config", "config.yml")["config"] == {"a": [1, 2]}


def test_tabs_inside_text_are_kept(tmp_path, understood):
    (tmp_path / "config.yml").write_text('a: "x\ty"\nb: |\n  x\n  \ty\n  -\tz\n')
    assert understood("train:main", "--config", "config.yml")["config"] == {"a": "x\ty", "b": "x\n\ty\n-\tz\n"}


def test_a_flag_takes_a_dict_without_spaces(understood):
    assert understood("train:main", "--set", "a={b:[1,\t2]}")["config"] == {"a": {"b": [1, 2]}}


def test_flags_win_over_the_file_and_text_stays_text(tmp_path, understood):
    (tmp_path / "job.yaml").write_text(SAMPLES["yaml"])
    flags = ["--num-workers=3", "--set=model.bias=false", "--set=note=a: b # $HOME", "--with=stall_timeout=60"]
    arguments = understood("job.yaml", *flags)
    assert (arguments["num_workers"], arguments["stall_timeout"]) == (3, 60)
    assert arguments["config"] == {**CONFIG, "model": {**CONFIG["model"], "bias": False}, "note": "a: b # $HOME"}


def test_paths_in_a_file_start_at_its_folder(tmp_path, understood):
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").touch()
    (project / "job.yaml").write_text("entrypoint: train.py:main\nstorage: runs")
    arguments = understood("project/job.yaml")
    assert (arguments["code_dir"], arguments["storage"]) == (str(project), str(project / "runs"))
    assert understood("project/job.yaml", "--storage", "here")["storage"] == str(tmp_path / "here")
    assert understood("installed:main")["code_dir"] is None


def test_data_in_a_file_starts_at_its_folder_too(tmp_path, understood):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/job.yaml").write_text(
        "entrypoint: a:b\nresume_from_checkpoint: Previous\ninputs: {vocab: data/vocab}\n"
        "datasets: {train: data/train.csv, test: {uri: data/test, format: csv}, more: 'data:load'}"
    )
    arguments = understood("project/job.yaml")
    data = tmp_path / "project/data"
    assert arguments["resume_from_checkpoint"] == "previous"
    assert arguments["inputs"] == {"vocab": f"{data}/vocab"}
    assert arguments["datasets"] == {
        "train": {"uri": f"{data}/train.csv"},
        "test": {"uri": f"{data}/test", "format": "csv"},
        "more": {"function": "data:load"},
    }


def test_a_ray_script_takes_its_options_after_two_dashes(tmp_path, capsys):
    (tmp_path / "train_ray.py").touch()
    assert main(["run", "--dry-run", "--with", "ray_script=train_ray.py", "--", "--epochs", "20"]) == 0
    assert json.loads(capsys.readouterr().out)["args"] == ["--epochs", "20"]


def test_a_search_space_makes_a_sweep(tmp_path, understood):
    (tmp_path / "sweep.yaml").write_text("entrypoint: a:b\nsearch_space:\n  lr: {loguniform: [1e-4, 1e-1]}")
    arguments = understood("sweep.yaml")
    assert (arguments["search_space"], arguments["num_samples"]) == ({"lr": {"loguniform": [0.0001, 0.1]}}, 1)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("job.yaml", b"entrypoint: a:b\nnum_worker: 2", "Did you mean 'num_workers'?"),
        ("job.yaml", b"entrypoint: a:b\nray_conn_id: ray", "only in Airflow"),
        ("job.yaml", b"entrypoint: a:b\ninputs:\n  data:", "inputs['data'] must be a URI"),
        ("job.yaml", b"num_workers: 2", "names no entrypoint"),
        ("job.yaml", b"config:\n  lr: 1\n  lr: 2", "'lr' is given twice"),
        ("job.yaml", b"config:\n\ta:\n    b: 2", "line 2 is indented with a tab"),
        ("job.yaml", b"config: !!python/name:os.getcwd", "Cannot read job.yaml"),
        ("job.yaml", b"name: caf\xe9", "Save it as UTF-8"),
        ("job.yaml", "config:\n\xa0\xa0lr: 1".encode(), "line 2 has a no-break space"),
        ("job.yaml", "config:\n  lr: 1e-3\xa0".encode(), "line 2 has a no-break space"),
        ("job.yaml", "callbacks:\n  - name:\xa0a".encode(), "line 2 has a no-break space"),
        ("job.toml", "lr =\xa01".encode(), r"in 'lr =\xa01'"),
        ("job.yaml", b"", "it is empty"),
        pytest.param("job.yaml", b"[" * 100_000, "Cannot read job.yaml", id="deep"),
        ("job.yaml", b"- a", "must hold names"),
        ("job.json", b"// mine\n{}", "at '// mine'. JSON allows no comments"),
        ("job.json", b'{"a": 1, "a": 2}', "'a' is given twice"),
        ("job.json", b'{"a":\n}', "line 2"),
        ("job.toml", b"\nlr = ", "Cannot read job.toml"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, capsys, name, content, said):
    (tmp_path / name).write_bytes(content)
    assert main(["run", name, "--dry-run"]) == 2
    assert said in capsys.readouterr().err


def test_help_imports_nothing_heavy_and_no_command_imports_airflow():
    code = """
import contextlib, sys
from airflow_provider_xtrain.cli import COMMANDS, main
def loaded_after(*lines):
    for line in lines:
        with contextlib.suppress(SystemExit):
            main(line)
    return {name.partition(".")[0] for name in sys.modules}
assert not loaded_after(["--help"]) & {"rich", "httpx", "yaml", "boto3"}
assert not loaded_after(*([name, "--help"] for name in COMMANDS)) & {"airflow", "ray", "torch", "boto3"}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [name for name in COMMANDS if f"usage: xtrain {name}" not in done.stdout] == []


@pytest.mark.parametrize("form", ["[*a{0}, *a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}, *a{0}]}}"])
def test_aliases_that_expand_past_the_limit_are_refused_unexpanded(tmp_path, capsys, form):
    lines = ["a0: &a0 {k: v}", *(f"a{n + 1}: &a{n + 1} {form.format(n)}" for n in range(25))]
    (tmp_path / "job.yaml").write_text("\n".join(lines))
    assert main(["run", "job.yaml", "--dry-run"]) == 2
    assert "aliases expanded" in capsys.readouterr().err


@pytest.mark.parametrize("assignment", ["a." * 5000 + "a=1", "a=" + "[" * 5000], ids=["name", "value"])
def test_a_flag_that_is_nested_too_deeply_is_refused(capsys, assignment):
    assert main(["run", "a:b", "--set", assignment, "--dry-run"]) == 2
    assert "--set" in capsys.readouterr().err
