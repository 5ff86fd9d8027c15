"""`datasets`, read through Ray Data. A missing, empty or unreadable one fails here, before workers start."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any

from ..run.arguments import DATA_FORMATS
from ..run.errors import InputError, XTrainError
from ..run.spec import Spec
from ..run.values import Json
from .demand import demand
from .process import ACCESS

_COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")


def read_datasets(spec: Spec) -> dict[str, Any]:
    if not spec.datasets:
        return {}
    import ray

    count, each = demand(spec)
    most = max(spec.num_workers) if isinstance(spec.num_workers, list) else count
    spare = ray.cluster_resources().get("CPU", 0) - most * each.get("CPU", 0)
    # Where workers may hold every CPU, reading must not need one, or they would wait for their data for ever.
    frugal = {"num_cpus": 0, "concurrency": max(2, count)} if spec.sweep or spare < 1 else {}
    return {name: _read(f"datasets[{name!r}]", frugal | options) for name, options in spec.datasets.items()}


def _read(label: str, options: Json) -> Any:
    import ray.data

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


def list_files(uri: str) -> list[str]:
    """The files with content that a file's URI, a folder's or a glob names."""
    parts = uri.split("/")
    fixed = next((place for place, part in enumerate(parts) if re.search(r"[*?\[]", part)), len(parts))
    if fixed == len(parts):
        return [uri] if _is_file(uri) else _visible(uri, ACCESS.open(uri).files())
    root = "/".join(parts[:fixed])
    sizes = ACCESS.open(root).files()
    return _visible(root, {name: size for name, size in sizes.items() if _matches(name.split("/"), parts[fixed:])})


def _is_file(uri: str) -> bool:
    filesystem, path = locate(uri)
    about = filesystem.get_file_info(path)
    return bool(about.is_file and about.size)


def _visible(root: str, sizes: dict[str, int]) -> list[str]:
    """Markers such as `_SUCCESS` and `.DS_Store` are not data."""
    return [f"{root}/{name}" for name, size in sorted(sizes.items()) if size and not re.search(r"(^|/)[._]", name)]


def _matches(path: list[str], pattern: list[str]) -> bool:
    if not path or not pattern:
        return not path and not pattern
    if pattern[0] == "**":
        return _matches(path, pattern[1:]) or _matches(path[1:], pattern) or len(pattern) == 1
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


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


def locate(uri: str) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path on it."""
    import pyarrow.fs

    if uri.startswith("s3://"):
        bucket = uri.split("/")[2]
        return pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")[0], uri.removeprefix("s3://")  # honours the endpoint
    if "://" not in uri:
        return pyarrow.fs.LocalFileSystem(), uri
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(uri)
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def _has_rows(uri: str, kind: str) -> bool:
    import pyarrow.parquet

    filesystem, path = locate(uri)
    if kind == "parquet":
        return bool(pyarrow.parquet.read_metadata(path, filesystem=filesystem).num_rows)
    with filesystem.open_input_stream(path) as stream:
        return bool(stream.read(1 << 16).strip(b" \t\r\n[]\xef\xbb\xbf"))
