"""Errors, sorted by what can be done about them."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches


class XTrainError(Exception):
    """Something failed, and another try may succeed."""


class InputError(XTrainError, ValueError):
    """Someone has to change something first, so no retry is spent on it."""


class StorageError(XTrainError):
    """The storage did not do what was asked."""


class DamagedCheckpointError(StorageError):
    """A checkpoint's files are not the ones that were committed."""


class FencedError(XTrainError):
    """This attempt has ended or was replaced, and may write no more."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(known)
    if close := get_close_matches(given, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}." if names else "There are none."


def is_typo(given: str, known: str) -> bool:
    """Whether one name is almost surely a typo of the other. It is strict, as real metrics' names are often alike."""
    words = [re.findall(r"[^\W\d_]+|\d+", name.lower()) for name in (given, known)]
    if "".join(words[0]) == "".join(words[1]):
        return True
    differing = [pair for pair in zip(*words, strict=False) if pair[0] != pair[1]]
    if len(words[0]) != len(words[1]) or len(differing) != 1:
        return False
    one, other = differing[0]
    if one[0] != other[0] or one.isdigit() or abs(len(one) - len(other)) > 1:
        return False
    if len(one) < 6:  # too short for more than a doubled letter, or letters that changed places
        return set(one) == set(other)
    return SequenceMatcher(None, one, other).ratio() >= 0.8
