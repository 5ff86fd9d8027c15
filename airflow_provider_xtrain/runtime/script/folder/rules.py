"""What a task's arguments say about the paths in its working folder. A `name` is a path from that folder."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ....run.arguments.script_checks import fixed_folder

UNFINISHED_SAVES = ".xtrain-unfinished"
"""The subfolder to which a restart moves the uncommitted saves of an absolute `checkpoint_glob`."""

_LOG = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|md|html|pdf|svg|png|jpe?g|gif|wav|mp4|lock|wandb)$|tfevents", re.I)
_TRACKERS_FOLDER = re.compile(r"(^|/)(wandb|mlruns)/")
_SETTINGS = re.compile(r"\.(json|ya?ml)$")
_TEMPORARY = re.compile(r"^te?mp[-_.]|[-_.](te?mp|part|partial|incomplete)$", re.I)
_RANK_OR_NUMBER = re.compile(r"(?:rank|shard)[-_=]?\d+|\d+[-_]of[-_]\d+|(?P<number>\d+(?:\.\d+)?)", re.I)
_MODEL_NUMBER = re.compile(r"(?:fold|seed|split|trial)[-_=]?\d+", re.I)
_STEP_NUMBER = re.compile(r"(?:step|epoch|iter|checkpoint|ckpt)[a-z]*[-_=]?(?:\d+|\*)", re.I)
_WILDCARDS = re.compile(r"[*?\[].*[*?\]]|[*?]")


@dataclass(frozen=True)
class FolderRules:
    path: Path
    checkpoint_glob: str | None = None
    checkpoint_marker: str | None = None
    exclude: Sequence[str] = ()

    @property
    def outside_folder(self) -> str | None:
        """The folder of an absolute `checkpoint_glob`. It is committed too, and the names in it are absolute."""
        if self.checkpoint_glob and os.path.isabs(self.checkpoint_glob):
            return str(fixed_folder(self.checkpoint_glob))
        return None

    @property
    def roots(self) -> list[str]:
        """The names of the folders that are committed. That of the working folder is empty."""
        if self.outside_folder:
            return ["", self.outside_folder]
        return [""]

    def name_of(self, path: str | os.PathLike[str]) -> str | None:
        """The name of a path that the script uses, or None if it is in no folder that is committed."""
        absolute = Path(os.path.abspath(path))
        if absolute.is_relative_to(self.path):
            return absolute.relative_to(self.path).as_posix()
        if self.outside_folder and absolute.is_relative_to(self.outside_folder):
            return str(absolute)
        return None

    def is_excluded(self, name: str) -> bool:
        if name.endswith(("__pycache__", UNFINISHED_SAVES)):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.exclude)

    def is_log(self, name: str) -> bool:
        """Whether the name is that of a log, a table or a picture. Such files are committed only with a save."""
        if not (_LOG.search(name) or _TRACKERS_FOLDER.search(name)) or name == self.checkpoint_glob:
            return False
        match = self.match_of(name)
        if match is None:
            return True
        is_marker = name == f"{match}/{self.checkpoint_marker}"
        return not is_marker and not numbers_in(self.wildcard_text(match))

    def may_be_save(self, name: str) -> bool:
        """Whether writing this file may be a save. JSON and YAML hold no weights, so they count only inside a match."""
        if self.is_log(name):
            return False
        return self.match_of(name) is not None or not _SETTINGS.search(name)

    def match_of(self, name: str) -> str | None:
        """The match of `checkpoint_glob` that this name is, or is inside."""
        if self.checkpoint_glob is None:
            return None
        patterns = self.checkpoint_glob.split("/")
        parts = name.split("/")[: len(patterns)]
        if len(parts) < len(patterns) or not all(map(_fits, parts, patterns)):
            return None
        if _TEMPORARY.search(parts[-1]) and not _TEMPORARY.search(patterns[-1]):
            return None
        return "/".join(parts)

    def wildcard_text(self, match: str) -> str:
        """What the pattern's `*` matched. With wildcards in several parts of the path, the last part counts."""
        patterns = (self.checkpoint_glob or "").split("/")
        for part, pattern in zip(reversed(match.split("/")), reversed(patterns), strict=True):
            wildcards = _WILDCARDS.search(pattern)
            if wildcards:
                suffix_length = len(pattern) - wildcards.end()
                return part[wildcards.start() : len(part) - suffix_length]
        return ""

    def model_of(self, match: str) -> str:
        """What tells a match from the saves of the script's other models, such as its folds. It may be empty.

        That is the match's folder if a wildcard chose more of it than a step, and words such as `fold3` in its name.
        """
        folder, name = posixpath.split(match)
        words = _MODEL_NUMBER.findall(name)
        folder_pattern = posixpath.dirname(self.checkpoint_glob or "")
        if glob.has_magic(_STEP_NUMBER.sub("", folder_pattern)):
            words.append(_STEP_NUMBER.sub("", folder))
        return " ".join(words)

    def step_of(self, match: str) -> int | None:
        text = self.wildcard_text(match)
        if re.fullmatch(r"[0-9]{1,15}", text) and numbers_in(_MODEL_NUMBER.sub("", match)):
            return int(text)
        return None


def numbers_in(text: str) -> list[float]:
    """The numbers in a name, without those of ranks and shards."""
    return [float(found["number"]) for found in _RANK_OR_NUMBER.finditer(text) if found["number"]]


def series_of(match: str) -> str:
    """The name without its numbers, so that `epoch-3.pt` and `epoch-4.pt` are of one series and `best.pt` is not."""

    def mask(found: re.Match[str]) -> str:
        return "#" if found["number"] else found[0]

    return _RANK_OR_NUMBER.sub(mask, match)


def is_inside(name: str, folders: set[str]) -> bool:
    """Whether the name is one of these, or below one."""
    while folders and name not in ("", "/"):
        if name in folders:
            return True
        name = posixpath.dirname(name)
    return False


def _fits(part: str, pattern: str) -> bool:
    """Whether one part of a path matches. As in a shell, a wildcard does not match a leading dot."""
    return fnmatchcase(part, pattern) and (pattern.startswith(".") or not part.startswith("."))
