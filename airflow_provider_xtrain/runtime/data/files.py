"""Finding the files that a dataset's URI or glob names."""

import os
import re
from typing import Any

import pyarrow.fs

from ..common.process import ACCESS


def list_files(uri: str) -> list[str]:
    """The files with content that a file's URI, a folder's or a glob names."""
    parts = uri.split("/")
    fixed = next((place for place, part in enumerate(parts) if re.search(r"[*?\[]", part)), len(parts))
    if fixed == len(parts):
        return [uri] if _is_file(uri) else _visible(uri, ACCESS.open(uri).files())
    from fsspec.utils import glob_translate

    root = "/".join(parts[:fixed])
    sizes = ACCESS.open(root).files()
    glob = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts[fixed:]]  # fsspec refuses `**.csv`
    pattern = re.compile(glob_translate("/".join(glob)))
    return _visible(root, {name: size for name, size in sizes.items() if pattern.match(name)})


def _is_file(uri: str) -> bool:
    filesystem, path = filesystem_of(uri)
    about = filesystem.get_file_info(path)
    return bool(about.is_file and about.size)


def _visible(root: str, sizes: dict[str, int]) -> list[str]:
    """Markers such as `_SUCCESS` and `.DS_Store` are not data."""
    return [f"{root}/{name}" for name, size in sorted(sizes.items()) if size and not re.search(r"(^|/)[._]", name)]


def filesystem_of(uri: str) -> tuple[Any, str]:
    """A pyarrow filesystem, and the path on it."""
    if uri.startswith("s3://"):
        bucket = uri.split("/")[2]
        return pyarrow.fs.FileSystem.from_uri(f"s3://{bucket}")[0], uri.removeprefix(
            "s3://"
        )  # from_uri obeys AWS_ENDPOINT_URL
    if "://" not in uri:
        return pyarrow.fs.LocalFileSystem(), uri
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(uri)
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def paths_of(uris: list[str]) -> tuple[Any, list[str]]:
    """As `filesystem_of`, for many files of one filesystem."""
    filesystem, first = filesystem_of(uris[0])
    shared_end = len(os.path.commonprefix([uris[0][::-1], first[::-1]]))  # noqa: RUF071
    return filesystem, [first[: len(first) - shared_end] + uri[len(uris[0]) - shared_end :] for uri in uris]
