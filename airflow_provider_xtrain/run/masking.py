"""Hides the values of `secret_env` in what a job writes."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from typing import Any, AnyStr, TextIO

MASK = "***"
SHORTEST_MASKED = 4
"""Masking a shorter value would garble the log, and show where it stands."""

_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{,13}")

_masked: list[str] = []
"""What this process hides, longest first."""


def start_masking(values: Iterable[str]) -> None:
    """Hides each line of the values, as Ray puts a prefix before each. It also hides their `repr` and JSON forms."""
    lines = {line.strip() for value in values for line in value.splitlines()}
    forms = {form for line in lines for form in (line, repr(line)[1:-1], json.dumps(line)[1:-1])}
    long_forms = [form for form in forms if len(form) >= SHORTEST_MASKED]
    _masked[:] = sorted({*_masked, *long_forms}, key=len, reverse=True)


def mask(data: AnyStr) -> AnyStr:
    for secret in _masked:
        if isinstance(data, str):
            data = data.replace(secret, MASK)
        else:
            secret_bytes = os.fsencode(secret)
            data = data.replace(secret_bytes, MASK.encode())
    return data


def mask_values(value: Any) -> Any:
    """Hides secrets in metrics. A secret that is a plain word, such as `train`, is hidden only as a word of a value."""
    if not _masked:
        return value
    if isinstance(value, dict):
        return {_mask_name(name): mask_values(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(mask_values, value))
    if isinstance(value, str):
        value = _mask_name(value)
        for word in filter(_PLAIN_WORD.fullmatch, _masked):
            value = re.sub(rf"\b{word}\b", MASK, value)
    return value


def _mask_name(name: str) -> str:
    for secret in _masked:
        if not _PLAIN_WORD.fullmatch(secret):
            name = name.replace(secret, MASK)
    return name


def masked_pieces(stream: BufferedIOBase) -> Iterator[bytes]:
    """Yields a stream's bytes as they come. An end that may be the start of a secret waits for the next bytes."""
    held = b""
    for piece in iter(lambda: stream.read1(1 << 16), b""):
        data = held + piece
        cut = len(data) - max((_overlap(data, os.fsencode(secret)) for secret in _masked), default=0)
        if mask(data[:cut]) + mask(data[cut:]) != mask(data):  # the cut is inside a whole secret
            cut = 0
        held = data[cut:]
        yield mask(data[:cut])
    yield mask(held)


def _overlap(data: bytes, secret: bytes) -> int:
    """How many bytes at the end of `data` are the start of `secret`, short of all of it."""
    size = len(secret)
    while True:
        size = secret.rfind(data[-1], 0, size - 1) + 1
        if size == 0 or data.endswith(secret[:size]):
            return size


class MaskedOutput:
    """Wraps `sys.stdout` or `sys.stderr`, and hides secrets in what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)
