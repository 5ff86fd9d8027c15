"""CSV as people save it: with a byte-order mark, another delimiter, CRLF, or blank rows."""

import codecs
import csv
import inspect
import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.csv
import ray.data

from ...run.errors import InputError, suggest
from ...run.failures.causes import CSV_TYPE_CHANGE
from ...run.values import Json
from ..common.process import say
from .files import open_file

_SAMPLE = 1 << 20
_GROUPS = {
    "read_options": pyarrow.csv.ReadOptions,
    "parse_options": pyarrow.csv.ParseOptions,
    "convert_options": pyarrow.csv.ConvertOptions,
}
_ABOVE_HEADER = re.compile(r"[\s,;]*|sep=.")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*|NA|N/A|n/a|NaN|nan|null|NULL")
_SPREADSHEET_ERROR = re.compile(r"\s*#[A-Z/0]+[!?]?")
_COMMA_NUMBER = re.compile(r"-?\d[\d.\s]*,\d[\d.,]*")


def tidy(dataset: Any, options: Json) -> Any:
    """The dataset with each block `tidied`."""
    resources = {"num_cpus": options["num_cpus"]} if "num_cpus" in options else {}
    return dataset.map_batches(tidied, batch_format="pyarrow", batch_size=None, **resources)


def count_rows(label: str, files: list[str], options: Json) -> int:
    """Reads every row, and so also finds a column whose type changes after the first block."""
    return sum(block.num_rows for file in files for block in _blocks(label, file, options))


def reader_options(label: str, files: list[str], options: Json) -> Json:
    """The arguments for `ray.data.read_csv`. `options` may also hold those of pyarrow's reader, by their own names."""
    guesses = [_guess(label, file, options) | options for file in dict.fromkeys([files[0], files[-1]])]
    if guesses[0] != guesses[-1]:
        raise InputError(
            f"{label}: {files[0]} and {files[-1]} differ in delimiter, encoding or first row. Save them alike."
        )
    grouped = _grouped(label, guesses[0])
    if not any(_try_reading(label, file, grouped) for file in files):
        raise InputError(f"{label} is empty: {files[0]} has no rows below its header.")
    return grouped


def _guess(label: str, uri: str, options: Json) -> Json:
    with open_file(uri) as stream:
        sample = stream.read(_SAMPLE)
    encoding = options.get("encoding") or json.detect_encoding(sample).removesuffix("-sig")  # pyarrow skips a UTF-8 BOM
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample).lstrip("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{label}: {uri} is not {encoding} text ({error}). Pass an option such as 'encoding': 'cp1252'."
        ) from None
    lines = text.splitlines()[options.get("skip_rows", 0) :]
    header_index = next((index for index, line in enumerate(lines) if not _ABOVE_HEADER.fullmatch(line)), 0)
    header = lines[header_index] if lines else ""

    def columns_with(delimiter: str) -> int:
        return len(next(csv.reader([header], delimiter=delimiter), []))

    guessed = {
        "encoding": encoding,
        "delimiter": max(",;\t|", key=columns_with),
        "use_threads": False,
        "newlines_in_values": True,
        "invalid_row_handler": _skip_if_blank,
    }
    if header_index:
        guessed["skip_rows"] = header_index
    return guessed


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip(" \t,;") else "skip"


def _grouped(label: str, settings: Json) -> Json:
    """The settings, with those of pyarrow's reader put in its three objects."""
    rest = dict(settings)
    groups = {}
    known = set(inspect.signature(ray.data.read_csv).parameters)
    for name, kind in _GROUPS.items():
        keys = [key for key in rest if hasattr(kind, key)]
        groups[name] = kind(**{key: rest.pop(key) for key in keys})
        known.update(vars(kind))
    unknown = sorted(set(rest) - known)
    if unknown:
        raise InputError(f"{label} has no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    return groups | rest


def _blocks(label: str, uri: str, options: Json) -> Iterator[Any]:
    is_open = False
    with open_file(uri) as stream:
        try:
            reader = pyarrow.csv.open_csv(stream, **{name: options[name] for name in _GROUPS})
            is_open = True
            yield from (tidied(pyarrow.Table.from_batches([batch])) for batch in reader)
        except pyarrow.ArrowInvalid as error:
            advice = "Fix that row, or pass options such as 'delimiter', or 'skip_rows' for lines above the header."
            type_change = re.search(CSV_TYPE_CHANGE, str(error))
            if is_open and type_change:
                name = _header(uri, options)[int(type_change[1])]
                advice = (
                    f"The first rows gave column {name!r} another type. Fix the value, list it in 'null_values', or "
                    f"pass 'column_types': {{{name!r}: 'float64'}}."
                )
            raise InputError(f"{label}: cannot read {uri}: {error}. {advice}") from None


def _header(uri: str, options: Json) -> list[str]:
    """All of the file's columns, also those that `include_columns` leaves out."""
    with open_file(uri) as stream:
        return list(pyarrow.csv.open_csv(stream, options["read_options"], options["parse_options"]).schema.names)


def _try_reading(label: str, uri: str, options: Json) -> int:
    """How many rows its first block has. Raises for what pyarrow would misread without an error."""
    block = next(_blocks(label, uri, options), None)
    if block is None:
        return 0
    names = block.column_names
    if len(names) > 1 and not any(names[1:]):
        raise InputError(f"{label}: the first row of {uri} looks like a title. Pass 'skip_rows' to get to the header.")
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{label}: {uri} has several columns named {name!r}. Rename them, or pass 'column_names'.")
    for name, column in zip(names, block.columns, strict=True):
        if pyarrow.types.is_string(column.type) and name not in options["convert_options"].column_types:
            described = f"{label}: column {name!r} of {uri}"
            values = [value for value in column.to_pylist() if value]
            _check_commas_in_numbers(described, name, values)
            _check_stray_words(described, name, values)
    return int(block.num_rows)


def _check_commas_in_numbers(column: str, name: str, values: list[str]) -> None:
    with_commas = [value for value in values if _COMMA_NUMBER.fullmatch(value)]
    if with_commas and all(re.fullmatch(r"[-\d.,\s]+", value) for value in values):
        raise InputError(
            f"{column} holds {with_commas[0]!r}, which would be read as text. "
            "If the comma is a decimal point, pass 'decimal_point': ','. Save numbers without thousands "
            f"separators. For text, pass 'column_types': {{{name!r}: 'string'}}."
        )


def _check_stray_words(column: str, name: str, values: list[str]) -> None:
    """Refuse a spreadsheet's errors among numbers. Other words only warn, as codes such as 1, 2, X look alike."""
    words = [value for value in values if not _NUMBER.fullmatch(value)]
    if not 0 < len(words) < len(values):
        return
    message = (
        f"{column} holds numbers and {words[0]!r}, which makes it text. Remove a totals row, skip a units row with "
        f"'skip_rows_after_names': 1, list the value in 'null_values', or pass 'column_types': {{{name!r}: 'string'}}."
    )
    if all(_SPREADSHEET_ERROR.fullmatch(word) for word in words):
        raise InputError(message)
    if len(words) == 1 and len(values) >= 4 and words[0] in (values[0], values[-1]):
        say(f"WARNING: {message}")


def tidied(table: Any) -> Any:
    """The table without the blank rows and columns that spreadsheets save, or spaces around the columns' names."""
    names = []
    columns = []
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if index and name.startswith(" ") and pyarrow.types.is_string(column.type):  # the file was typed as `a, b`
            column = pyarrow.compute.utf8_ltrim(column, " ")
        if name.strip() or not pyarrow.types.is_null(column.type):
            names.append(name.strip())
            columns.append(column)
    if not columns:
        return table.select([])
    has_any_value = reduce(pyarrow.compute.or_, map(_has_value, columns))
    return pyarrow.table(columns, names=names).filter(has_any_value)


def _has_value(column: Any) -> Any:
    if pyarrow.types.is_string(column.type):
        return pyarrow.compute.not_equal(column, "").fill_null(False)
    return column.is_valid()
