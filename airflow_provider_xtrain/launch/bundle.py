"""Zips code for the cluster. A zip is named by its content's hash, because Ray caches packages by name."""

import hashlib
import io
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from ..run.errors import InputError
from ..run.logs import ignoring
from ..run.values import Json

MAX_BYTES = 95 << 20  # Ray's dashboard takes 100 MiB
MAX_FILES = 50_000
IGNORE_FILES = (".gitignore", ".rayignore")
LEFT_OUT = (".git", ".hg", ".env", ".env.*", "*.pyc", "__pycache__/", ".*_cache/", ".tox/", "node_modules/")

_PACKAGE = Path(__file__).parent.parent
_SHIPPED = ("__init__.py", "checkpoint", "dcp.py", "loop", "run", "runtime")


@dataclass(frozen=True)
class _IgnoreList:
    source: str
    """Where the patterns are written, for messages."""

    folder: str
    """The folder that they start at: empty, or a path in `code_dir` with a final slash."""

    spec: GitIgnoreSpec


@dataclass(frozen=True)
class Package:
    digest: str
    data: bytes
    hidden_stdlib_modules: tuple[str, ...] = ()
    """The package's top-level modules that have the name of one in the standard library."""

    left_out: tuple[Json, ...] = ()
    """The rules that left something out, as a claim stores them."""

    @property
    def name(self) -> str:
        return f"_ray_pkg_xtrain{self.digest[:32]}.zip"

    @property
    def uri(self) -> str:
        return f"gcs://{self.name}"

    def in_one_folder(self) -> bytes:
        """The zip as Ray wants it from storage: with one top folder, which Ray strips."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self.data)) as source, zipfile.ZipFile(buffer, "w") as archive:
            for entry in source.infolist():
                moved = zipfile.ZipInfo(f"xtrain-{self.digest[:16]}/{entry.filename}")
                moved.external_attr = entry.external_attr
                archive.writestr(moved, source.read(entry), zipfile.ZIP_DEFLATED, compresslevel=1)
        return buffer.getvalue()


@cache
def runtime_package() -> Package:
    """This package's cluster side. It is shipped with each job, so the cluster needs no install or upgrade."""
    sources = (path for path in _PACKAGE.rglob("*.py") if path.relative_to(_PACKAGE).parts[0] in _SHIPPED)
    return _zip({path.relative_to(_PACKAGE.parent).as_posix(): path for path in sources})


def module_package(name: str, source: str) -> Package:
    return _zip({f"{name}.py": source.encode()})


def code_package(folder: Path, excludes: Sequence[str] = ()) -> Package:
    if not folder.is_dir():
        raise InputError(f"code_dir {folder} is not a folder. A relative code_dir starts at the DAG file's folder.")
    if isinstance(excludes, str):
        excludes = [excludes]
    ignore_lists = [
        _IgnoreList("xtrain's defaults", "", _parse(LEFT_OUT)),
        _IgnoreList("runtime_env['excludes']", "", _parse(excludes or ())),
    ]
    left_out: list[Json] = []
    try:
        package = _zip(_files_to_ship(folder, ignore_lists, left_out))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot pack code_dir {folder}: {error}. Fix that file, or list it in .rayignore.") from None
    return replace(package, left_out=tuple(left_out))


def _files_to_ship(folder: Path, ignore_lists: list[_IgnoreList], left_out: list[Json]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name, path in _walk(folder, "", ignore_lists, left_out, above=()):
        files[name] = path
        if len(files) > MAX_FILES:
            raise InputError(f"code_dir {folder} holds over {MAX_FILES:,} files, as in {name}. Use a .rayignore file.")
    if not files:
        raise InputError(f"code_dir {folder} holds no file to ship. Check its {' and '.join(IGNORE_FILES)}.")
    sizes = {name: path.stat().st_size for name, path in files.items()}
    total = sum(size + 2 * len(name) + 100 for name, size in sizes.items())  # with each file's headers in the zip
    if total > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise InputError(
            f"code_dir {folder} holds {total / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20} MiB. The largest: "
            f"{', '.join(f'{name} ({sizes[name] / 2**20:,.1f} MiB)' for name in largest)}. "
            "List data in a .rayignore file, and read it from storage."
        )
    return files


def _parse(lines: Iterable[str]) -> GitIgnoreSpec:
    """Parse ignore patterns. A line that is not a valid pattern is skipped, as git does."""
    spec = GitIgnoreSpec.from_lines([])
    for line in lines:
        with ignoring(ValueError, re.error):
            spec += GitIgnoreSpec.from_lines([line])
    return spec


def _walk(
    folder: Path, prefix: str, ignore_lists: list[_IgnoreList], left_out: list[Json], above: tuple[Path, ...]
) -> Iterator[tuple[str, Path]]:
    """The files to ship. Each rule that leaves something out is added to `left_out`."""
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").is_dir()
    if folder.resolve() in above or (prefix and is_environment):
        return
    for ignore_file in filter(Path.is_file, (folder / name for name in IGNORE_FILES)):
        lines = ignore_file.read_text("utf-8-sig", errors="replace").splitlines()
        ignore_lists = [*ignore_lists, _IgnoreList(prefix + ignore_file.name, prefix, _parse(lines))]
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if path.is_dir():
            name += "/"
        rule = _rule_against(name, ignore_lists)
        if rule:
            if rule not in left_out:
                left_out.append(rule)
        elif path.is_dir():
            yield from _walk(path, name, ignore_lists, left_out, (*above, folder.resolve()))
        elif path.is_file():
            yield name, path


def _rule_against(name: str, ignore_lists: list[_IgnoreList]) -> Json | None:
    """The rule that leaves a path out, if one does. The last list that matches the path decides."""
    for ignore_list in reversed(ignore_lists):
        match = ignore_list.spec.check_file(name.removeprefix(ignore_list.folder))
        if match.index is None:
            continue
        if not match.include:
            return None
        pattern: Any = list(ignore_list.spec.patterns)[match.index]
        return {
            "source": ignore_list.source,
            "folder": ignore_list.folder,
            "pattern": pattern.pattern,
            "regex": pattern.regex.pattern,
        }
    return None


def _zip(files: Mapping[str, Path | bytes]) -> Package:
    buffer = io.BytesIO()
    digest = hashlib.sha256()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, file in sorted(files.items()):
            content = file if isinstance(file, bytes) else file.read_bytes()
            entry = zipfile.ZipInfo(name)
            is_executable = isinstance(file, Path) and file.stat().st_mode & 0o100
            mode = 0o755 if is_executable else 0o644
            entry.external_attr = mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
            digest.update(f"{name}\0{entry.external_attr}\0{len(content)}\0".encode() + content)
    hidden_stdlib_modules = tuple(filter(_hides_stdlib_module, sorted(files)))
    return Package(digest.hexdigest(), buffer.getvalue(), hidden_stdlib_modules)


def _hides_stdlib_module(path: str) -> bool:
    module = re.fullmatch(r"(\w+)(/__init__)?\.py", path)
    return module is not None and module[1] in sys.stdlib_module_names
