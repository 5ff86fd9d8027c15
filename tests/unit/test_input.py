"""Input as people give it."""

import io
import json
import os
import zipfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from airflow_provider_xtrain.launch import bundle
from airflow_provider_xtrain.run.arguments.location import clean_uri, task_uri
from airflow_provider_xtrain.run.arguments.parsing import check_arguments
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.values import MAX_METRICS, finite, plain_metrics, revive


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        *[(uri, "s3://b/p") for uri in ("s3://b/p/", "s3://b//p", "S3://b/p", "s3a://b/p", " s3://b/p\n")],
        *[(uri, "/p") for uri in ("file:///p", "file://localhost/p/", "//p", "/q/../p", Path("/p"))],
        ("~/runs", os.path.expanduser("~/runs")),
        ("GS://b/p/", "gs://b/p"),
        ("hdfs://host:8020/me@team", "hdfs://host:8020/me@team"),
    ],
)
def test_uris_are_cleaned(given, clean):
    assert clean_uri(given) == clean


@pytest.mark.parametrize("given", ["", None, 3, "runs", "s3://", "s3://b/../p", "s3://host:9000/b"])
def test_a_wrong_uri_gets_an_example(given):
    with pytest.raises(InputError, match="s3://bucket/prefix"):
        clean_uri(given)


@pytest.mark.parametrize("given", ["s3://key:marker@b/p", "s3://key:mar/marker@b/p", "sftp://me:a/marker@host/p"])
def test_a_password_in_a_uri_is_refused_unquoted(given):
    with pytest.raises(InputError) as raised:
        clean_uri(given)
    assert "marker" not in str(raised.value)


def test_distinct_run_ids_stay_distinct_and_inside_the_storage(tmp_path):
    ids = ["a:b", "a+b", "a/b", "a b", "a_b", "..", ".", "../x", "/", "", "é", "e\u0301", "a\n", "x" * 250, "x" * 249]
    ids.append(Path(task_uri("", "d", "a:b", "t")).parent.name)
    folders = [Path(task_uri(str(tmp_path), "dag", run_id, "task")) for run_id in ids]
    for folder in folders:
        folder.mkdir(parents=True)
    assert {folder.resolve().parents[1] for folder in folders} == {tmp_path.resolve() / "dag"}


@pytest.mark.parametrize(
    ("name", "given", "clean"),
    [
        *[("entrypoint", text, "pkg.train:main") for text in ("pkg/train.py:main", "pkg.train.main")],
        ("entrypoint", " ./train.py:main ", "train:main"),
        ("num_workers", "4", 4),
        ("num_workers", (1, 4.0), [1, 4]),
        ("use_gpu", "false", False),
        ("stall_timeout", timedelta(minutes=1), 60),
        ("may_change", "epochs", ["epochs"]),
        ("exclude", set("hgfedcba"), list("abcdefgh")),
        ("resume_from_checkpoint", {"checkpoint": "s3://b/c/"}, "s3://b/c"),
        ("config", {"a": (1, np.float32(0.5)), "b": "007"}, {"a": [1, 0.5], "b": "007"}),
    ],
)
def test_arguments_are_cleaned(name, given, clean):
    assert check_arguments({name: given}) == {name: clean}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        *[({"entrypoint": given}, "train:main") for given in ("train", "train.py", "a:b; rm x", print)],
        *[({"num_workers": given}, "num_workers") for given in (0, 1.5, True, (4, 1), "many")],
        ({"metric_mode": "maxx"}, "Did you mean 'max'"),
        ({"resources_per_worker": {"gpu": 1}, "use_gpu": False}, "Set use_gpu=True"),
        ({"resume_from_checkpoint": {"checkpoint": None}}, "without a checkpoint"),
        ({"config": {"a": {1: 2}}}, "Use string keys"),
        ({"config": {"a": [{"b": {1}}]}}, r"config\['a'\]\[0\]\['b'\] is a set"),
        ({"config": nested(40)}, "levels deep"),
        ({"config": {"a": "x" * 2**20}}, "pass its URI"),
        ({"config": {"a": range(10**12)}}, "pass its URI"),
        ({"config": {"a": np.broadcast_to(0, (10**6, 10**6))}}, "pass its URI"),
        ({"runtime_env": {"env_vars": {"A": "x" * 60_000}}}, "hangs Ray"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        check_arguments(arguments)


def test_odd_metrics_become_strict_json_and_only_finite_ones_rank():
    given = {"nan": np.float32("nan"), "inf": -np.inf, "n": np.int64(3), "val": {"loss": np.array(0.5)}, 1: "<script>"}
    metrics = json.loads(json.dumps(plain_metrics({**given, "huge": 10**400}), allow_nan=False))
    assert {name: finite(metrics, name) for name in ("nan", "inf", "n", "val/loss", "1", "huge", "absent")} == {
        **dict.fromkeys(("nan", "inf", "1", "huge", "absent")),
        "n": 3,
        "val/loss": 0.5,
    }
    assert (revive(metrics)["inf"], metrics["1"]) == (-np.inf, "<script>")


def test_metrics_hold_no_character_that_postgresql_refuses():
    assert plain_metrics({"te\0xt": "a\0b\udc80é"}) == {"text": "ab?é"}


@pytest.mark.parametrize(
    "metrics",
    [
        dict.fromkeys(range(MAX_METRICS + 1), 0),
        {"text": "x" * 2_000_000},
        {"logits": np.broadcast_to(0.0, (10**6, 10**6))},
    ],
    ids=["count", "text", "array"],
)
def test_too_many_metrics_are_refused(metrics):
    with pytest.raises(InputError, match="files of the checkpoint"):
        plain_metrics(metrics)


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def shipped(folder, excludes=()):
    return set(zipfile.ZipFile(io.BytesIO(bundle.code_package(folder, excludes).data)).namelist())


def test_clutter_and_secrets_stay_at_home(tmp_path):
    clutter = [".git/HEAD", ".env", "pkg/.env.prod", "any/pyvenv.cfg", "any/lib/x.py", "pkg/__pycache__/a.pyc"]
    tree(tmp_path, dict.fromkeys(["train.py", "pkg/a.py", *clutter], ""))
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("absent")
    assert shipped(tmp_path) == {"train.py", "pkg/a.py"}


def test_ignore_files_work_as_in_git(tmp_path):
    rules = {".gitignore": "\ufeffdata/\r\n*.csv\r\n!\r\n\\\r\n", "pkg/.rayignore": "!labels.csv\n/notes\n"}
    others = ["train.py", "data/x", "a.csv", "pkg/labels.csv", "pkg/b.csv", "pkg/notes", "notes", "big.bin"]
    tree(tmp_path, {**rules, **dict.fromkeys(others, "")})
    assert shipped(tmp_path, ["*.bin"]) == shipped(tmp_path, "*.bin") == {*rules, "train.py", "pkg/labels.csv", "notes"}


def test_a_package_is_named_by_its_content_alone(tmp_path):
    first, second = (tree(tmp_path / name, {"train.py": "1"}) for name in "ab")
    os.utime(second / "train.py", (0, 0))
    assert bundle.code_package(first) == bundle.code_package(second)
    assert bundle.code_package(first).name != bundle.code_package(tree(second, {"train.py": "2"})).name


def test_over_the_size_limit_the_largest_files_are_named(tmp_path):
    tree(tmp_path, {"train.py": "", "data/big.npy": ""})
    os.truncate(tmp_path / "data/big.npy", 200 << 20)
    with pytest.raises(InputError, match=r"The largest: data/big.npy \(200.0 MiB\)"):
        bundle.code_package(tmp_path)


def test_a_code_dir_that_cannot_be_shipped_says_why(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="not a folder"):
        bundle.code_package(tmp_path / "absent")
    with pytest.raises(InputError, match="no file to ship"):
        bundle.code_package(tmp_path)
    with pytest.raises(InputError, match="Cannot pack"):
        bundle.code_package(tree(tmp_path, {"train.py": "", "latin-\udce9": ""}))
    monkeypatch.setattr(bundle, "MAX_FILES", 1)
    with pytest.raises(InputError, match="over 1 files"):
        bundle.code_package(tmp_path)


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "arguments", [{"num_workers": 10**9}, {"num_workers": (1, 10**400)}, {"config": {"a": doubled(30)}}]
)
def test_input_past_a_limit_is_refused(arguments):
    with pytest.raises(InputError, match=r"limit is 100,000|too large|more values than fit"):
        check_arguments(arguments)


@pytest.mark.parametrize("metrics", [{"k" * 2_000_000: 1}, {"text": np.str_("x" * 2_000_000)}], ids=["key", "numpy"])
def test_a_long_key_or_numpy_text_counts_against_a_reports_limit(metrics):
    with pytest.raises(InputError, match="the limit is 10,000"):
        plain_metrics(metrics)


def test_metrics_that_contain_themselves_are_refused_at_once():
    metrics = {}
    metrics.update(left=metrics, right=metrics)
    with pytest.raises(InputError, match="the limit is 10,000"):
        plain_metrics(metrics)
