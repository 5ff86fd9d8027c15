"""Asking a cluster about a job without waiting for it, so that a hung dashboard holds none of the caller's threads."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

from ...run.journal.folder import Run
from ...run.journal.state import Attempt
from ..jobs import Job, UnreachableError
from . import ClusterProvider

_PROMPT = 1.0
_NO_ANSWER = 30.0


class _Pool(ThreadPoolExecutor):
    """The threads of one cluster."""

    is_slow = False

    def timed(self, ask: Callable[[], Job | None]) -> Job | None:
        began = time.monotonic()
        try:
            return ask()
        finally:
            self.is_slow = time.monotonic() - began > _PROMPT


@cache
def _pool_of(cluster: Hashable) -> _Pool:
    return _Pool(4, thread_name_prefix="xtrain-jobs-api")


class NonBlockingFinder:
    """Asks about one job. While a request is under way, `find` repeats the answer or the error before it."""

    def __init__(self, cluster: ClusterProvider, name: Hashable) -> None:
        self._cluster = cluster
        self._pool = _pool_of(name)
        self._request: Future[Job | None] | None = None
        self._asked_at = 0.0
        self._answered: Future[Job | None] | None = None

    def find(self, run: Run, attempt: Attempt) -> Job | None:
        if self._request is None:
            self._request = self._pool.submit(self._pool.timed, lambda: self._cluster.find(run, attempt))
            self._asked_at = time.monotonic()
        timeout = 0 if self._pool.is_slow else _PROMPT
        if wait([self._request], timeout).done:
            self._answered = self._request
            self._request = None
            return self._answered.result()
        self._pool.is_slow = True
        waited = time.monotonic() - self._asked_at
        if waited > _NO_ANSWER:
            raise UnreachableError(f"The cluster has not answered for {waited:.0f} s.")
        return self._answered.result() if self._answered else Job("RUNNING")
