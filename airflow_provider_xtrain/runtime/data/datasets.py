"""`datasets`, read through Ray Data. A missing, empty or unreadable one fails here, before workers start."""

import codecs
import io
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.parquet
import ray

from ...run.arguments.checks import DATA_FORMATS
from ...run.arguments.resources import resource_demand
from ...run.arguments.spec import Spec
from ...run.errors import InputError, XTrainError
from ...run.values import Json
from ..common.process import say
from ..common.user_code import load_function

_MAX_BYTES_TO_COUNT = 256 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")


def read_datasets(spec: Spec, config: Json, check_rows: bool = False) -> dict[str, Any]:
    """Ray's datasets, by name.

    :param check_rows: Also read enough to find what would go wrong in mid-training. A job needs that only once.
    """
    if not spec.datasets:
        return {}
    worker_count, worker_resources = resource_demand(spec)
    most_workers = max(spec.num_workers) if isinstance(spec.num_workers, list) else worker_count
    spare_cpus = ray.cluster_resources().get("CPU", 0) - most_workers * worker_resources.get("CPU", 0)
    default_options = {}
    if spec.sweep or spare_cpus < 1:
        # Where workers may hold every CPU, reading must not need one, or they would wait for their data for ever.
        default_options = {"num_cpus": 0, "concurrency": max(2, worker_count)}
    datasets = {}
    for name, given in spec.datasets.items():
        label = f"datasets[{name!r}]"
        options = dict(given)
        is_split = options.pop("split", True)
        workers = worker_count if is_split else 1
        if "function" not in options:
            datasets[name] = _read(label, default_options | options, workers, check_rows)
            continue
        datasets[name] = _from_function(label, options["function"], config)
        if check_rows and spare_cpus < 1:
            say(
                f"WARNING: the workers take every CPU of the cluster, and {label} waits for ever if its tasks need "
                "one. Use fewer workers, add a node, or pass num_cpus=0 to its reads and transforms."
            )
    return datasets


def _from_function(label: str, path: str, config: Json) -> Any:
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    function = load_function(path, label)
    dataset = function(config)
    if not isinstance(dataset, ray.data.Dataset):
        raise InputError(f"{label}: {path} must return a ray.data.Dataset, not a {type(dataset).__name__}.")
    return dataset


def _read(label: str, options: Json, workers: int = 1, check_rows: bool = True) -> Any:
    import ray.data  # only now, as these are slow to import

    from . import csv_files
    from .files import filesystem_of, list_files, path_of

    ray.data.DataContext.get_current().enable_progress_bars = False
    uri = options.pop("uri")
    uris, kind = _of_one_format(label, uri, list_files(uri), options.pop("format", None))
    # Plain paths, because Ray would decode a URI, and misread a key with a space or a percent sign.
    filesystem = filesystem_of(uris[0])
    paths = list(map(path_of, uris))
    options = {"file_extensions": None, **options}
    rows = None
    try:
        if kind == "csv":
            options = csv_files.reader_options(label, uris, options)
            if check_rows and _is_small(filesystem, paths):
                rows = csv_files.count_rows(label, uris, options)
        elif kind == "json":
            if check_rows and _is_small(filesystem, paths):
                rows = _count_lines(filesystem, paths)
        else:
            rows, schema = _read_footers(label, filesystem, paths, options.get("columns"))
            if schema is not None:
                options.setdefault("schema", schema)
        if check_rows:
            _check_row_count(label, uri, rows, workers)
        read = getattr(ray.data, f"read_{kind}")
        dataset = read(paths, filesystem=filesystem, **options)
        if kind == "csv":
            return csv_files.tidy(dataset, options)
        return dataset
    except XTrainError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{label} cannot be read as {kind} from {uri}: {error}") from None


def _check_row_count(label: str, uri: str, rows: int | None, workers: int) -> None:
    """Say what Ray drops to give every worker equally many rows. `rows` is None if they were not counted."""
    if rows == 0:
        raise InputError(f"{label} is empty: {uri} holds no rows.")
    if rows is not None and rows < workers:
        raise InputError(f"{label} has {rows} rows for {workers} workers, so each would get none. Use fewer workers.")
    if rows is None and workers > 1:
        amount = f"up to {workers - 1} rows"
    elif rows is not None and rows % workers:
        amount = f"{rows % workers} of {rows:,} rows"
    else:
        return
    say(f"{label}: each pass leaves out {amount}, so that all {workers} workers get equally many.")


def _is_small(filesystem: Any, paths: list[str]) -> bool:
    return len(paths) <= 1000 and sum(info.size for info in filesystem.get_file_info(paths)) <= _MAX_BYTES_TO_COUNT


def _count_lines(filesystem: Any, paths: list[str]) -> int | None:
    """The number of rows in JSON Lines files. None if a line is not one whole object, as in a JSON array."""
    count = 0
    for path in paths:
        with filesystem.open_input_stream(path) as stream:
            for line in io.BufferedReader(stream):
                text = line.strip(b" \t\r\n[]" + codecs.BOM_UTF8)
                if not text:
                    continue
                begins_an_object = line.lstrip(b" \t" + codecs.BOM_UTF8).startswith(b"{")
                if not (begins_an_object and text.endswith(b"}")):
                    return None
                count += 1
    return count


def _read_footers(label: str, filesystem: Any, paths: list[str], columns: list[str] | None) -> tuple[int, Any]:
    """The number of rows, and if the files' columns differ, a schema with all of them. Ray would take the first's."""

    def read(path: str) -> tuple[int, Any]:
        footer = pyarrow.parquet.read_metadata(path, filesystem=filesystem)
        fields = footer.schema.to_arrow_schema()
        return footer.num_rows, pyarrow.schema(field for field in fields if columns is None or field.name in columns)

    rows = 0
    schemas = {}
    with ThreadPoolExecutor(16) as pool:
        for count, schema in pool.map(read, paths):
            rows += count
            schemas[str(schema.remove_metadata())] = schema
    if len(schemas) == 1:
        return rows, None
    unified = pyarrow.unify_schemas(list(schemas.values()), promote_options="permissive")
    lacking = [name for name in unified.names if any(name not in schema.names for schema in schemas.values())]
    if lacking:
        say(f"{label}: some files lack the columns {lacking}. Their rows have None there.")
    fields = [field.with_nullable(True) for field in unified]
    for name in columns or []:
        if name not in unified.names and f"/{name}=" in paths[0]:  # a partition's column, whose value is in the path
            fields.append((name, "string"))
    return rows, pyarrow.schema(fields)


def _of_one_format(label: str, uri: str, files: list[str], kind: str | None) -> tuple[list[str], str]:
    """The files to read, and their format. Without a `kind`, their names must tell it."""
    if not files:
        raise InputError(f"{label} is missing or empty: no file with content is at {uri}.")
    if kind:
        return files, kind
    kinds = {file: _format_of(file) for file in files}
    found = set(filter(None, kinds.values()))
    if len(found) != 1:
        raise InputError(
            f"{label} holds {' and '.join(sorted(found)) or 'no Parquet, CSV or JSON Lines'} files. Narrow it with a "
            f"glob, or name the format: {{'uri': {uri!r}, 'format': 'csv'}}."
        )
    return [file for file in files if kinds[file]], found.pop()


def _format_of(file: str) -> str | None:
    name = _COMPRESSED.sub("", file.lower())
    return DATA_FORMATS.get(name.rpartition(".")[2])
