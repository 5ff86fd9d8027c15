"""Finding and reading datasets, up to the point where Ray Data takes over."""

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.runtime.data import csv_files, datasets
from airflow_provider_xtrain.runtime.data.files import list_files

ROWS = [{"name": "Zoë", "size": 1.5}, {"name": "a;b,c", "size": 2.0}]
CLEAN = 'name,size\nZoë,1.5\n"a;b,c",2\n'


def read(tmp_path, data, **options):
    (path := tmp_path / "rows.csv").write_bytes(data)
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
