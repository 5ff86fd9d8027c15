"""The exception with which a worker fails."""

from ray import cloudpickle

from ...run.logs import ignoring


class WorkerFailedError(Exception):
    """Carries the user's exception as bytes, since one that cannot be unpickled would hide the failure from Ray."""

    def __init__(self, headline: str, pickled: bytes = b"") -> None:
        super().__init__(headline)
        self.pickled = pickled

    @classmethod
    def wrap(cls, headline: str, error: BaseException) -> "WorkerFailedError":
        with ignoring(Exception):
            return cls(headline, cloudpickle.dumps(error))
        return cls(headline)

    def unwrap(self) -> Exception:
        with ignoring(Exception):
            return cloudpickle.loads(self.pickled)  # type: ignore[no-any-return]
        return self
