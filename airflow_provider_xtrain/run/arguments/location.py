"""Where runs live: one spelling for each storage URI, and one folder for each task instance."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import InputError

_URI = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]*)://(?P<rest>.*)", re.DOTALL)
_MAX_SEGMENT_LENGTH = 100

PROJECT_FILE = ".project"
"""A file beside the generations of a run of `xtrain run`. It names the project that first used the run's name."""


def clean_uri(given: Any, name: str = "storage") -> str:
    """Returns `s3://bucket/prefix`, an absolute folder, or another fsspec URL, without a trailing slash."""
    if not isinstance(given, (str, os.PathLike)) or not str(given).strip():
        raise InputError(f"{name} must be a URI such as 's3://bucket/prefix' or an absolute folder, not {given!r}.")
    text = str(given).strip()
    match = _URI.fullmatch(text)
    if not match:
        return _clean_folder(text, name)
    scheme = match["scheme"].lower()
    rest = match["rest"]
    if re.match(r"[^/]*:([^/]*|(?!\d*/).*)@", rest):  # a password may contain slashes, as AWS's secret keys do
        raise InputError(f"{name} holds a password, which would end up in logs. Use a connection or the environment.")
    if scheme == "file":
        return _clean_folder(unquote(rest.removeprefix("localhost")), name)
    if scheme not in ("s3", "s3a", "s3n"):
        return f"{scheme}://{rest.rstrip('/')}"
    parts = [part for part in rest.split("/") if part]
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0]) or {".", ".."} & set(parts):
        raise InputError(
            f"{name} {text!r} is not of the form 's3://bucket/prefix'. An endpoint belongs in the AWS connection."
        )
    return "s3://" + "/".join(parts)


def locate(given: object, name: str, base: Path = Path()) -> str:
    """Like `clean_uri`, for one process that has a current folder: a relative path starts at `base`."""
    if isinstance(given, (str, os.PathLike)) and str(given).strip() and "://" not in str(given):
        given = os.path.abspath(base / os.path.expanduser(str(given).strip()))
    return clean_uri(given, name)


def _clean_folder(text: str, name: str) -> str:
    folder = os.path.expanduser(text)
    if not os.path.isabs(folder):
        raise InputError(
            f"{name} {text!r} is a relative path, which means another folder to each process. "
            "Give an absolute folder or 's3://bucket/prefix'."
        )
    return os.path.normpath("/" + folder.lstrip("/"))


def task_uri(storage: str, dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> str:
    """The folder that holds every generation of one task instance's run."""
    index = [str(map_index)] if map_index >= 0 else []
    return "/".join([storage, segment(dag_id), segment(run_id), segment(task_id), *index])


def segment(name: str) -> str:
    """A readable folder name. An altered one ends in `~` and a hash, so distinct names stay distinct."""
    safe = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", name)[:_MAX_SEGMENT_LENGTH]
    if name and safe == name:
        return name
    name_hash = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{safe}~{name_hash[:12]}"


def local_home() -> Path:
    """Where the embedded Ray and its runs are kept. The operators and the command line share it."""
    return Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser().absolute() / "xtrain"
