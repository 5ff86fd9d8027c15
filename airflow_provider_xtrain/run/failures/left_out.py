"""Explains a missing file by the rule that left it out of the shipped code."""

import posixpath
import re
from collections.abc import Sequence

from ..values import Json
from .outcome import Outcome

_SAYS_MISSING = re.compile(r"FileNotFoundError|no such file|not found|not exist|(cannot|unable to) find", re.IGNORECASE)
_QUOTED = re.compile(r"""['"]([^'"]+)['"]""")
_UNQUOTED_PATH = re.compile(r"[\w./-]*[./][\w-]+")
_UNPACKED_BY_RAY = r".*/runtime_resources/working_dir_files/[^/]+"
_IN_SCRATCH = r".*/xtrain-\d+(-scripts)?/.*?/(work|code)"
_COPY_OF_CODE_DIR = re.compile(f"^({_UNPACKED_BY_RAY}|{_IN_SCRATCH})/")


def explain_missing_file(outcome: Outcome, rules: Sequence[Json]) -> str:
    """Advice for a failure that names a file which one of the claim's `left_out` rules matches. Otherwise empty."""
    for path in _missing_paths(f"{outcome.message}\n{outcome.detail}"):
        for rule in rules:
            if _matches(rule, path):
                return (
                    f"{path} was not shipped: the rule {rule['pattern']!r} in {rule['source']} leaves it out of "
                    f"code_dir. Put it in storage and pass inputs={{{path!r}: URI}}, or ship it with the line "
                    f"'!{rule['pattern']}' in {rule['folder']}.rayignore."
                )
    return ""


def _missing_paths(error_text: str) -> list[str]:
    """The paths inside `code_dir` that the text reports as missing."""
    paths = []
    for line in error_text.splitlines():
        if not _SAYS_MISSING.search(line):
            continue
        for named in _QUOTED.findall(line) or _UNQUOTED_PATH.findall(line):
            path = posixpath.normpath(_COPY_OF_CODE_DIR.sub("", named))
            if not path.startswith(("/", "../")) and "://" not in named:
                paths.append(path)
    return paths


def _matches(rule: Json, path: str) -> bool:
    if not path.startswith(rule["folder"]):
        return False
    inside = path.removeprefix(rule["folder"])
    return any(re.search(rule["regex"], spelling) for spelling in (inside, f"{inside}/"))
