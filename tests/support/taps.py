"""Real stores with a tap on every request, and a clock that moves only when told."""

from airflow_provider_xtrain.run.store import Access

WRITES = ("write", "create", "upload", "delete", "delete_file")


class Crash(BaseException):
    """The process died here."""


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Tapped:
    """An `Access` that lists its `requests`, and calls `before(method, key)` and `after(method, key)` around each."""

    def __init__(self, access=None, before=None, after=None):
        self._access = access or Access()
        self.outage_timeout = self._access.outage_timeout
        self.before, self.after, self.requests = before, after, []

    def open(self, uri):
        store = self._access.open(uri)
        for method in ("read", "names", "files", "read_range", "write", "create", "delete", "delete_file"):
            setattr(store, method, self._tap(method, getattr(store, method)))
        return store

    def _tap(self, method, real):
        def tapped(key="", *arguments, **options):
            self.requests.append((method, key))
            if self.before:
                self.before(method, key)
            answer = real(key, *arguments, **options)
            if self.after:
                self.after(method, key)
            return answer

        return tapped
