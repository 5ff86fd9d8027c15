"""Finding the files that a dataset's URI or glob names."""

import re
from typing import Any

import fsspec
import pyarrow.fs
from fsspec.utils import glob_translate

from ..common.process import ACCESS


def list_files(uri: str) -> list[str]:
    """The files with content that a file's URI, a folder's or a glob names."""
    parts = uri.split("/")
    fixed = next((index for index, part in enumerate(parts) if re.search(r"[*?\[]", part)), len(parts))
    if fixed == len(parts):
        if _is_file(uri):
            return [uri]
        return _visible(uri, ACCESS.open(uri).files())
    root = "/".join(parts[:fixed])
    sizes = ACCESS.open(root).files()
    glob = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts[fixed:]]  # fsspec refuses `**.csv`
    pattern = re.compile(glob_translate("/".join(glob)))
    return _visible(root, {name: size for name, size in sizes.items() if pattern.match(name)})


def _is_file(uri: str) -> bool:
    info = filesystem_of(uri).get_file_info(path_of(uri))
    return bool(info.is_file and info.size)


def _visible(root: str, sizes: dict[str, int]) -> list[str]:
    """The URIs of the files that hold data. Empty files and markers such as `_SUCCESS` and `.DS_Store` do not."""
    return [f"{root}/{name}" for name, size in sorted(sizes.items()) if size and not re.search(r"(^|/)[._]", name)]


def filesystem_of(uri: str) -> Any:
    """A pyarrow filesystem. Opening one can take a request."""
    if uri.startswith("s3://"):
        bucket = uri.split("/")[2]
        filesystem, _ = pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")  # only from_uri obeys AWS_ENDPOINT_URL
        return filesystem
    if "://" not in uri:
        return pyarrow.fs.LocalFileSystem()
    filesystem, _ = fsspec.core.url_to_fs(uri)
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))


def path_of(uri: str) -> str:
    """The file's path on its filesystem."""
    if uri.startswith("s3://") or "://" not in uri:
        return uri.removeprefix("s3://")
    return str(fsspec.core.strip_protocol(uri))


def open_file(uri: str) -> Any:
    return filesystem_of(uri).open_input_stream(path_of(uri))
