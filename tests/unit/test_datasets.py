"""Finding and reading datasets, up to the point where Ray Data takes over."""

import re

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from airflow_provider_xtrain.run.arguments import checks
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.runtime.data import csv_files, datasets
from airflow_provider_xtrain.runtime.data.files import list_files

ROWS = [{"name": "Zoë", "size": 1.5}, {"name": "a;b,c", "size": 2.0}]
CLEAN = 'name,size\nZoë,1.5\n"a;b,c",2\n'


def read(tmp_path, data, **options):
    path = tmp_path / "rows.csv"
    path.write_bytes(data)
    settings = csv_files.reader_options("rows", [str(path)], options)
    return csv_files.tidied(pyarrow.csv.read_csv(path, **settings)).to_pylist()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", ",\n").replace(",size", ", size").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        'name;size\r\n\r\nZoë;1.5\r\n;\r\n"a;b,c";2\r\n  \r\n'.encode("utf-8-sig"),
        "\n\nname\tsize\nZoë\t1.5\na;b,c\t2".encode(),
        'sep=;\nname;size\nZoë;1.5\n"a;b,c";2\n'.encode(),
    ],
)
def test_csv_as_people_save_it_reads_like_the_clean_file(tmp_path, data):
    assert read(tmp_path, data) == ROWS


@pytest.mark.parametrize(
    ("data", "cause", "options"),
    [
        (CLEAN.encode("cp1252"), "'encoding'", {"encoding": "cp1252"}),
        ('name;size\nZoë;1,5\n"a;b,c";2\n'.encode(), "'decimal_point'", {"decimal_point": ","}),
        (f"My export\n{CLEAN}".encode(), "'skip_rows'", {"skip_rows": 1}),
        (f"My export,\n{CLEAN}".encode(), "'skip_rows'", {"skip_rows": 1}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(tmp_path, data, cause, options):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)
    assert read(tmp_path, data, **options) == ROWS


def test_thousands_separators_are_not_read_as_text(tmp_path):
    with pytest.raises(InputError, match="thousands"):
        read(tmp_path, b'name,size\na,1.5\nb,"1,200.25"\n')


def test_a_misspelt_reader_option_is_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'delimiter'"):
        read(tmp_path, CLEAN.encode(), delimeter=";")


def test_files_folders_and_globs(tmp_path):
    for name in ("a.csv", "deep/b.csv", "c.txt", "_SUCCESS"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")

    def found(pattern):
        return [file.removeprefix(f"{tmp_path}/") for file in list_files(f"{tmp_path}{pattern}")]

    assert found("") == ["a.csv", "c.txt", "deep/b.csv"]
    assert found("/a.csv") == found("/*.csv") == ["a.csv"]
    assert found("/**/*.csv") == ["a.csv", "deep/b.csv"]
    assert found("/**") == found("")
    assert found("/**.csv") == found("/[ab].c?v") == found("/[!c].*") == ["a.csv"]
    assert found("/*/*.csv") == found("/d*/**") == ["deep/b.csv"]


@pytest.mark.parametrize("name", ["absent.parquet", "empty.parquet", "header.csv", "blank.jsonl", "zero.csv"])
def test_a_missing_or_empty_dataset_is_refused(tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.table({"a": pyarrow.array([], "int64")}), tmp_path / "empty.parquet")
    for file, text in {"header.csv": "a,b\n", "blank.jsonl": "\n\n", "zero.csv": ""}.items():
        (tmp_path / file).write_text(text)

    with pytest.raises(InputError, match="empty"):
        datasets._read("rows", {"uri": str(tmp_path / name)})


@pytest.mark.parametrize(
    ("rows", "stray", "options"),
    [
        ("text,kg\na,1\nb,2\nc,3\n", "kg", {"skip_rows_after_names": 1}),
        ("a,1\nb,2\nc,3\n,Total\n", "Total", {"null_values": ["Total"]}),
    ],
)
def test_a_word_in_a_column_of_numbers_is_named(tmp_path, capsys, rows, stray, options):
    assert len(read(tmp_path, f"name,size\n{rows}".encode())) == 4
    assert re.search(f"WARNING: .*column 'size'.*{stray!r}", capsys.readouterr().out)
    assert read(tmp_path, f"name,size\n{rows}".encode(), **options)[0] == {"name": "a", "size": 1}


def test_a_spreadsheet_s_error_value_is_refused(tmp_path):
    data = b"name,size\na,1\nb,#DIV/0!\n"
    with pytest.raises(InputError, match=r"column 'size'.*#DIV/0!"):
        read(tmp_path, data)
    assert [row["size"] for row in read(tmp_path, data, null_values=["#DIV/0!"])] == [1, None]


def test_codes_that_are_often_numbers_stay_text(tmp_path):
    assert [row["code"] for row in read(tmp_path, b"code\n12\nA7\n9\nB2\n14\n")] == ["12", "A7", "9", "B2", "14"]


def test_a_space_typed_after_each_comma_is_not_kept(tmp_path):
    assert read(tmp_path, b"size, name\n1.5, Zoe\n") == [{"size": 1.5, "name": "Zoe"}]


@pytest.mark.parametrize("options", [{}, {"include_columns": ["amount"]}])
def test_a_column_that_changes_its_type_late_is_named_before_training(tmp_path, options):
    (tmp_path / "late.csv").write_text("id,amount\n" + "1,2\n" * 400_000 + "1,12.5\n")
    with pytest.raises(InputError, match=r"'column_types': \{'amount': 'float64'\}"):
        datasets._read("rows", {"uri": str(tmp_path / "late.csv"), **options})


@pytest.fixture
def asked_of_ray(monkeypatch):
    """`_read` returns the arguments that it would give to Ray's reader."""
    for kind in ("csv", "json", "parquet"):
        monkeypatch.setattr(f"ray.data.read_{kind}", lambda paths, file_extensions=None, **options: options)
    monkeypatch.setattr(csv_files, "tidy", lambda dataset, _: dataset)


@pytest.mark.parametrize("name", ["five.parquet", "five.csv", "five.jsonl"])
def test_rows_that_sharding_leaves_out_are_counted(tmp_path, capsys, asked_of_ray, name):
    pyarrow.parquet.write_table(pyarrow.table({"a": range(5)}), tmp_path / "five.parquet")
    (tmp_path / "five.csv").write_text("a\n" + "1\n" * 5)
    (tmp_path / "five.jsonl").write_text('{"a": 1}\n\n' * 5)

    datasets._read("rows", {"uri": str(tmp_path / name)}, workers=2)
    assert "leaves out 1 of 5 rows" in capsys.readouterr().out
    with pytest.raises(InputError, match="5 rows for 6 workers"):
        datasets._read("rows", {"uri": str(tmp_path / name)}, workers=6)


def test_parquet_files_of_different_columns_are_read_with_all_or_refused(tmp_path, capsys, asked_of_ray):
    for name, columns in {"a": {"id": [1]}, "b": {"id": [2], "extra": [0.5]}}.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / f"{name}.parquet")
    assert datasets._read("rows", {"uri": str(tmp_path)})["schema"].names == ["id", "extra"]
    assert "lack the columns ['extra']" in capsys.readouterr().out

    pyarrow.parquet.write_table(pyarrow.table({"id": ["three"]}), tmp_path / "c.parquet")
    with pytest.raises(InputError, match="id has incompatible types"):
        datasets._read("rows", {"uri": str(tmp_path)})


def test_only_the_chosen_parquet_columns_must_agree(tmp_path, asked_of_ray):
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "x": [1]}), tmp_path / "1.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"id": ["b"], "x": [2], "late": [3]}), tmp_path / "2.parquet")
    assert datasets._read("rows", {"uri": str(tmp_path), "columns": ["x", "late"]})["schema"].names == ["x", "late"]


@pytest.mark.parametrize(
    ("given", "cleaned"),
    [
        (" data.text : load ", {"function": "data.text:load"}),
        ("data/text.py:load", {"function": "data.text:load"}),
        ({"function": "data:load", "split": "false"}, {"function": "data:load", "split": False}),
        ({"uri": "s3://ml/val", "split": True}, {"uri": "s3://ml/val"}),
        ("/data/12:30", {"uri": "/data/12:30"}),
        ("s3://ml/hour=12:30", {"uri": "s3://ml/hour=12:30"}),
    ],
)
def test_a_function_is_told_from_a_uri(given, cleaned):
    assert checks.datasets({"train": given}, "datasets") == {"train": cleaned}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"function": "data:load", "uri": "/data"}, "takes no 'uri'"),
        ({"uri": "/data", "split": "val"}, "True or False"),
    ],
)
def test_options_that_a_dataset_cannot_use_are_refused(given, words):
    with pytest.raises(InputError, match=words):
        checks.datasets({"train": given}, "datasets")


def test_a_function_must_return_a_ray_dataset():
    with pytest.raises(InputError, match=r"must return a ray\.data\.Dataset, not a str"):
        datasets._from_function("datasets['train']", "json:dumps", {})
