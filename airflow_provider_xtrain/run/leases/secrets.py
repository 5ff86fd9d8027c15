"""How the values of `secret_env` reach a job.

They are split with a one-time pad. The pad goes in the Ray job's variables and the rest in storage, so neither alone
tells anything but their length, rounded up.
"""

import base64
import json
import os
import secrets
from collections.abc import Mapping

from ..errors import InputError, StorageError, XTrainError
from ..journal.folder import Run, attempt_path
from ..logs import ignoring
from ..masking import start_masking
from ..store import Store

PAD_VARIABLE = "XTRAIN_SECRETS_PAD"
MAX_BYTES = 32 << 10


def split(values: Mapping[str, str]) -> tuple[str, bytes]:
    """Returns the pad, and the bytes to store."""
    for name, value in values.items():
        if "\0" in value:
            raise InputError(f"The secret for {name} has a NUL character, which no environment variable can hold.")
    plain = json.dumps(values).encode()
    if len(plain) > MAX_BYTES:
        raise InputError(f"The values of secret_env exceed {MAX_BYTES >> 10} KiB. Mount large ones on the nodes.")
    plain += b" " * (-len(plain) % 256)
    pad = secrets.token_bytes(len(plain))
    return base64.b64encode(pad).decode(), _xor(plain, pad)


def store_secrets(store: Store, attempt: int, stored: bytes) -> None:
    store.write(f"{_folder(attempt)}/values", stored)


def delete_secrets(run: Run, attempt: int) -> None:
    """Call this when an attempt ends. If it fails, the next try does it."""
    if run.journal.state.attempts[attempt - 1].has_secrets:
        with ignoring(XTrainError):
            run.store.delete(_folder(attempt))


def read_secrets(store: Store, attempt: int) -> dict[str, str]:
    """Returns the values, in a process of the job. From now on, this process masks them."""
    pad = os.environ.get(PAD_VARIABLE)
    if not pad:
        return {}
    stored = store.read(f"{_folder(attempt)}/values")
    if stored is None:
        raise StorageError(f"The values of secret_env for attempt {attempt} are no longer stored.")
    values: dict[str, str] = json.loads(_xor(stored, base64.b64decode(pad)))
    start_masking([*values.values(), pad])  # the log is kept in the storage, and code may print all its variables
    return values


def _folder(attempt: int) -> str:
    return attempt_path(attempt, "secrets")


def _xor(data: bytes, pad: bytes) -> bytes:
    return bytes(byte ^ pad_byte for byte, pad_byte in zip(data, pad, strict=True))
