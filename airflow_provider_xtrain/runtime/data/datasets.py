"""`datasets`, read through Ray Data. A missing, empty or unreadable one fails here, before workers start."""

import re
from typing import Any

import pyarrow.parquet
import ray

from ...run.checks import DATA_FORMATS
from ...run.errors import InputError, XTrainError
from ...run.spec import Spec
from ...run.values import Json
from ..common.resources import resource_demand
from .files import filesystem_of, list_files

_COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")


def read_datasets(spec: Spec) -> dict[str, Any]:
    if not spec.datasets:
        return {}
    count, each = resource_demand(spec)
    most = max(spec.num_workers) if isinstance(spec.num_workers, list) else count
    spare = ray.cluster_resources().get("CPU", 0) - most * each.get("CPU", 0)
    # Where workers may hold every CPU, reading must not need one, or they would wait for their data for ever.
    without_cpus = {"num_cpus": 0, "concurrency": max(2, count)} if spec.sweep or spare < 1 else {}
    return {name: _read(f"datasets[{name!r}]", without_cpus | options) for name, options in spec.datasets.items()}


def _read(label: str, options: Json) -> Any:
    import ray.data  # only now, as it is slow to import

    ray.data.DataContext.get_current().enable_progress_bars = False
    uri = options.pop("uri")
    files, kind = _of_one_format(label, uri, list_files(uri), options.pop("format", None))
    try:
        if kind == "csv":
            from .csv_files import read_csv

            return read_csv(label, files, options)
        if not any(_has_rows(file, kind) for file in files):
            raise InputError(f"{label} is empty: {uri} holds no rows.")
        if kind == "json":
            return ray.data.read_json(files, **{"file_extensions": None, **options})
        return ray.data.read_parquet(files, **{"file_extensions": None, **options})
    except XTrainError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{label} cannot be read as {kind} from {uri}: {error}") from None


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


def _has_rows(uri: str, kind: str) -> bool:
    filesystem, path = filesystem_of(uri)
    if kind == "parquet":
        return bool(pyarrow.parquet.read_metadata(path, filesystem=filesystem).num_rows)
    with filesystem.open_input_stream(path) as stream:
        return bool(stream.read(1 << 16).strip(b" \t\r\n[]\xef\xbb\xbf"))
