"""Errors, sorted by what can be done about them."""

from collections.abc import Iterable


class XTrainError(Exception):
    """Something failed, and another try may fare better."""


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
    from difflib import get_close_matches

    names = sorted(known)
    if close := get_close_matches(given, names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}." if names else "There are none."


def is_slip(given: str, known: str) -> bool:
    """Whether one name looks like a mistyping of the other: `los` of `loss`, but not `top5` of `top1`."""
    from difflib import SequenceMatcher

    same_digits = list(filter(str.isdigit, given)) == list(filter(str.isdigit, known))
    alike = SequenceMatcher(None, given.lower(), known.lower()).ratio() >= 0.75
    return same_digits and alike and abs(len(given) - len(known)) <= 1
