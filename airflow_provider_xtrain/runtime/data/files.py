"""Finding the files that a dataset's URI or glob names."""

import os
import re
from typing import Any

import pyarrow.fs

from ..common.process import ACCESS


def list_files(uri: str) -> list[str]:
    """The files with content that a file's URI, a folder's or a glob names."""
    parts = uri.split("/")
    fixed = next((index for index, part in enumerate(parts) if re.search(r"[*?\[]", part)), len(parts))
    if fixed == len(parts):
        if _is_file(uri):
            return [uri]
        return _visible(uri, ACCESS.open(uri).files())
    from fsspec.utils import glob_translate

    root = "/".join(parts[:fixed])
    sizes = ACCESS.open(root).files()
    glob = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts[fixed:]]  # fsspec refuses `**.csv`
    pattern = re.compile(glob_translate("/".join(glob)))
    return _visible(root, {name: size for name, size in sizes.items() if pattern.match(name)})


def _is_file(uri: str) -> bool:
    filesystem, path = filesystem_of(uri)
    info = filesystem.get_file_info(path)
    return bool(info.is_file and info.size)


def _visible(root: str, sizes: dict[str, int]) -> list[str]:
    """The URIs of the files that hold data. Empty files and markers such as `_SUCCESS` and `.DS_Store` do not."""
    return [f"{root}/{name}" for name, size in sorted(sizes.items()) if size and not re.search(r"(^|/)[._]", name)]


def filesystem_of(uri: str) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path on it."""
    if uri.startswith("s3://"):
        bucket = uri.split("/")[2]
        filesystem, _ = pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")  # only from_uri obeys AWS_ENDPOINT_URL
        return filesystem, uri.removeprefix("s3://")
    if "://" not in uri:
        return pyarrow.fs.LocalFileSystem(), uri
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(uri)
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def paths_of(uris: list[str]) -> tuple[Any, list[str]]:
    """The filesystem and the paths of many files. It is opened once, as that can take a request."""
    filesystem, first_path = filesystem_of(uris[0])
    # A URI and its path end alike. What comes before that end is the same for all the files.
    shared_end = os.path.commonprefix([uris[0][::-1], first_path[::-1]])[::-1]  # noqa: RUF071
    uri_prefix = uris[0].removesuffix(shared_end)
    path_prefix = first_path.removesuffix(shared_end)
    return filesystem, [path_prefix + uri[len(uri_prefix) :] for uri in uris]
