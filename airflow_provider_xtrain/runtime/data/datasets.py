"""`datasets`, read through Ray Data. A missing, empty or unreadable one fails here, before workers start."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.parquet
import ray

from ...run.checks import DATA_FORMATS
from ...run.errors import InputError, XTrainError
from ...run.resources import resource_demand
from ...run.spec import Spec
from ...run.values import Json
from ..common.process import say
from ..common.user_code import load_function
from .files import list_files, paths_of

_MAX_BYTES_TO_COUNT = 256 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")


def read_datasets(spec: Spec, config: Json, check_rows: bool = False) -> dict[str, Any]:
    """`check_rows` also reads enough of the data to find what would go wrong in mid-training. Once a job is enough."""
    if not spec.datasets:
        return {}
    count, each = resource_demand(spec)
    most = max(spec.num_workers) if isinstance(spec.num_workers, list) else count
    spare = ray.cluster_resources().get("CPU", 0) - most * each.get("CPU", 0)
    # Where workers may hold every CPU, reading must not need one, or they would wait for their data for ever.
    without_cpus = {"num_cpus": 0, "concurrency": max(2, count)} if spec.sweep or spare < 1 else {}
    datasets = {}
    for name, given in spec.datasets.items():
        label, options = f"datasets[{name!r}]", dict(given)
        workers = count if options.pop("split", True) else 1
        if "function" not in options:
            datasets[name] = _read(label, without_cpus | options, workers if check_rows else None)
            continue
        datasets[name] = _from_function(label, options["function"], config)
        if check_rows and spare < 1:
            say(
                f"WARNING: the workers take every CPU of the cluster, and {label} waits for ever if its tasks need "
                "one. Use fewer workers, add a node, or pass num_cpus=0 to its reads and transforms."
            )
    return datasets


def _from_function(label: str, path: str, config: Json) -> Any:
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    if not isinstance(dataset := load_function(path, label)(config), ray.data.Dataset):
        raise InputError(f"{label}: {path} must return a ray.data.Dataset, not a {type(dataset).__name__}.")
    return dataset


def _read(label: str, options: Json, workers: int | None = 1) -> Any:
    import ray.data  # only now, as it is slow to import

    from . import csv_files

    ray.data.DataContext.get_current().enable_progress_bars = False
    uri = options.pop("uri")
    uris, kind = _of_one_format(label, uri, list_files(uri), options.pop("format", None))
    # Plain paths, because Ray would decode a URI, and misread a key with a space or a percent sign.
    filesystem, paths = paths_of(uris)
    options = {"file_extensions": None, **options}
    try:
        if kind == "csv":
            options = csv_files.reader_options(label, uris, options)
            rows = csv_files.count_rows(label, uris, options) if workers and _is_small(filesystem, paths) else None
        elif kind == "json":
            rows = _count_lines(filesystem, paths) if workers else None
        else:
            rows, schema = _read_footers(label, filesystem, paths, options.get("columns"))
            options = options if schema is None else {"schema": schema, **options}
        if workers:
            _check_row_count(label, uri, rows, workers)
        dataset = getattr(ray.data, f"read_{kind}")(paths, filesystem=filesystem, **options)
        return csv_files.tidy(dataset, options) if kind == "csv" else dataset
    except XTrainError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{label} cannot be read as {kind} from {uri}: {error}") from None


def _check_row_count(label: str, uri: str, rows: int | None, workers: int) -> None:
    """Ray gives every worker equally many rows, and drops the rest. `rows` is None if they were not counted."""
    if rows == 0:
        raise InputError(f"{label} is empty: {uri} holds no rows.")
    if rows is not None and rows < workers:
        raise InputError(f"{label} has {rows} rows for {workers} workers, so each would get none. Use fewer workers.")
    if left_out := workers - 1 if rows is None else rows % workers:
        amount = f"up to {left_out} rows" if rows is None else f"{left_out} of {rows:,} rows"
        say(f"{label}: each pass leaves out {amount}, so that all {workers} workers get equally many.")


def _is_small(filesystem: Any, paths: list[str]) -> bool:
    return len(paths) <= 1000 and sum(one.size for one in filesystem.get_file_info(paths)) <= _MAX_BYTES_TO_COUNT


def _count_lines(filesystem: Any, paths: list[str]) -> int | None:
    """None for data that is too large to count, or that is one JSON array."""
    if not _is_small(filesystem, paths):
        return None
    count = 0
    for path in paths:
        with filesystem.open_input_stream(path) as stream:
            for line in io.BufferedReader(stream):
                if text := line.strip(b" \t\r\n[]\xef\xbb\xbf"):
                    if not (line.lstrip(b" \t\xef\xbb\xbf").startswith(b"{") and text.endswith(b"}")):
                        return None
                    count += 1
    return count


def _read_footers(label: str, filesystem: Any, paths: list[str], columns: list[str] | None) -> tuple[int, Any]:
    """The number of rows, and if the files' columns differ, a schema with all of them. Ray would take the first's."""

    def read(path: str) -> tuple[int, Any]:
        footer = pyarrow.parquet.read_metadata(path, filesystem=filesystem)
        fields = footer.schema.to_arrow_schema()
        return footer.num_rows, pyarrow.schema(one for one in fields if columns is None or one.name in columns)

    rows, schemas = 0, {}
    with ThreadPoolExecutor(16) as pool:
        for count, schema in pool.map(read, paths):
            rows, schemas[str(schema.remove_metadata())] = rows + count, schema
    if len(schemas) == 1:
        return rows, None
    whole = pyarrow.unify_schemas(list(schemas.values()), promote_options="permissive")
    if partial := [name for name in whole.names if any(name not in one.names for one in schemas.values())]:
        say(f"{label}: some files lack the columns {partial}. Their rows have None there.")
    in_paths = [name for name in columns or [] if name not in whole.names and f"/{name}=" in paths[0]]
    return rows, pyarrow.schema([one.with_nullable(True) for one in whole] + [(name, "string") for name in in_paths])


def _of_one_format(label: str, uri: str, files: list[str], kind: str | None) -> tuple[list[str], str]:
    if not files:
        raise InputError(f"{label} is missing or empty: no file with content is at {uri}.")
    if kind:
        return files, kind
    kinds = {file: DATA_FORMATS.get(_COMPRESSED.sub("", file.lower()).rpartition(".")[2]) for file in files}
    if len(found := set(filter(None, kinds.values()))) != 1:
        raise InputError(
            f"{label} holds {' and '.join(sorted(found)) or 'no Parquet, CSV or JSON Lines'} files. Narrow it with a "
            f"glob, or name the format: {{'uri': {uri!r}, 'format': 'csv'}}."
        )
    return [file for file in files if kinds[file]], found.pop()
