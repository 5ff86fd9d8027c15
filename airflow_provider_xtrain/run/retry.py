"""Retrying with exponential back-off. The S3 client needs this on the cluster, where Ray brings no library for it."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


def retry(call: Callable[[], T], on: type[Exception], timeout: float) -> T:
    """Call again while it raises `on`, until `timeout` seconds after the first failure. Then raise the last error."""
    back_off = _BackOff(timeout)
    while True:
        try:
            return call()
        except on as error:
            time.sleep(back_off.pause_after(error))


async def retry_async(call: Callable[[], Awaitable[T]], on: type[Exception], timeout: float) -> T:
    from asyncio import sleep  # not at the top, as the driver starts faster without asyncio

    back_off = _BackOff(timeout)
    while True:
        try:
            return await call()
        except on as error:
            await sleep(back_off.pause_after(error))


class _BackOff:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadline: float | None = None
        self._failures = 0

    def pause_after(self, error: Exception) -> float:
        """Seconds to wait before the next call. Raises the error if the time is up."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        if time.monotonic() >= self._deadline:
            raise error
        self._failures += 1
        if self._failures == 3:  # one or two failures are common, and not worth a line in the log
            log.warning("%s Trying again for up to %g s.", error, self._timeout)
        return min(0.1 * 2.0 ** min(self._failures, 6), 5) * random.uniform(0.5, 1)
