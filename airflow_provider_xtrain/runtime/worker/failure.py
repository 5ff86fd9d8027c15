"""The exception with which a worker fails."""

from ray import cloudpickle

from ...run.logs import ignoring
from ...run.masking import mask


class WorkerFailedError(Exception):
    """Carries the user's exception as bytes, since one that cannot be unpickled would hide the failure from Ray."""

    def __init__(self, headline: str, pickled: bytes = b"") -> None:
        super().__init__(headline)
        self.pickled = pickled

    @classmethod
    def wrap(cls, headline: str, error: BaseException) -> "WorkerFailedError":
        """An exception that holds a secret is left out, as a trial's is stored in `error.pkl`."""
        with ignoring(Exception):
            pickled = cloudpickle.dumps(error)
            if mask(pickled) == pickled:
                return cls(headline, pickled)
        return cls(headline)

    def unwrap(self) -> Exception:
        with ignoring(Exception):
            return cloudpickle.loads(self.pickled)  # type: ignore[no-any-return]
        return self
