"""Errors, sorted by what can be done about them."""

from collections.abc import Iterable
from difflib import get_close_matches


class XTrainError(Exception):
    """Something failed, and another try may succeed."""


class InputError(XTrainError, ValueError):
    """Someone has to change something first, so no retry is spent on it."""


class StorageError(XTrainError):
    """The storage did not do what was asked."""


class DamagedCheckpointError(StorageError):
    """A checkpoint's files are not the ones that were committed."""


class CredentialsError(StorageError):
    """The storage's credentials are missing or have expired."""


class FileChangedError(XTrainError):
    """A checkpoint's file was written to while it was being read."""

    @classmethod
    def of(cls, path: object) -> "FileChangedError":
        return cls(
            f"{path} changed while the checkpoint was being read, so it was not committed. Call report() only after "
            "every write has ended: wait for an asynchronous save, and keep logs elsewhere."
        )


class ChangeRefusedError(InputError):
    """The try's settings differ from those of the stored run, which is left as it is."""


class DivergedError(InputError):
    """The loss is no longer finite, and `on_nan` is not "warn"."""


class RunDeletedError(XTrainError):
    """The run was deleted while this was about to change it."""


class ConnectionNotFoundError(XTrainError):
    """Airflow answers the same for a secrets back end that is down, so this may pass."""

    def __init__(self, conn_id: str, advice: str) -> None:
        super().__init__(
            f"The connection {conn_id!r} was not found: it is not defined, or the secrets back end is down. {advice}"
        )


class FencedError(XTrainError):
    """This attempt has ended or was replaced, and may write no more."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = sorted(known)
    if not names:
        return "There are none."
    nearest = get_close_matches(given, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}."
