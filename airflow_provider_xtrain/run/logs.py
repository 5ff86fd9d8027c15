"""Debug logging, which XTRAIN_LOG_LEVEL=DEBUG turns on."""

import logging
import os
import sys
from contextlib import suppress
from types import TracebackType

_PACKAGE = __name__.partition(".")[0]
log = logging.getLogger(__name__)


def use_log_level_of_environment() -> None:
    """Call this in each process of a job, whose output becomes the task's log."""
    logger = logging.getLogger(_PACKAGE)
    level = os.environ.get("XTRAIN_LOG_LEVEL", "").strip().upper()
    if level not in ("DEBUG", "INFO") or logger.handlers:
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("[xtrain] %(levelname)s %(module)s.%(funcName)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


class ignoring(suppress):
    """Like `contextlib.suppress`, and it logs the error that it ignores at debug level."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, frames: TracebackType | None
    ) -> bool:
        is_ignored = bool(super().__exit__(kind, error, frames))
        if is_ignored:
            log.debug("Ignored %r", error, stacklevel=2)
        return is_ignored
