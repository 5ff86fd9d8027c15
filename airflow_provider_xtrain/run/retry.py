"""Retrying with exponential back-off. The S3 client needs this on the cluster, where Ray brings no library for it."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


def retry(call: Callable[[], T], on: type[Exception], timeout: float, is_long: bool = False) -> T:
    """Call again while it raises `on`, for `timeout` seconds. If one call `is_long`, they count from its failure."""
    began = time.monotonic()
    failures = 0
    while True:
        try:
            return call()
        except on as error:
            failures += 1
            if is_long and failures == 1:
                began = time.monotonic()
            time.sleep(_pause(error, failures, began + timeout))


async def retry_async(call: Callable[[], Awaitable[T]], on: type[Exception], timeout: float) -> T:
    from asyncio import sleep  # not at the top, as the driver starts faster without asyncio

    deadline = time.monotonic() + timeout
    failures = 0
    while True:
        try:
            return await call()
        except on as error:
            failures += 1
            await sleep(_pause(error, failures, deadline))


def _pause(error: Exception, failures: int, deadline: float) -> float:
    """Seconds to wait before the next call. Raises the error if the time is up."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise error
    log.debug("Trying again after %r", error)
    if failures == 3:  # one or two failures are common, and not worth a line in the log
        log.warning("%s Trying again for up to %.0f s.", error, left)
    return min(0.1 * 2.0 ** min(failures, 6), 5) * random.uniform(0.5, 1)
