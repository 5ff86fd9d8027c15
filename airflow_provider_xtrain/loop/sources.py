"""What `Loop` needs of a loader, whether its data is map-style or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Cursor:
    """How far a pass over the data is.

    For map-style data it counts the samples of all ranks together, or their batches if the loader has a batch sampler.
    For a stream it counts each rank's batches, and `length` is 0.
    """

    taken: int = 0
    length: int = 0


class DataSource(ABC):
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @abstractmethod
    def batches(self, seed: int, epoch: int, cursor: Cursor, saved: Any = None) -> Iterator[tuple[Cursor, Any]]:
        """This rank's batches after the cursor, each with the cursor after it. All ranks get equally many.

        :param saved: On a resume, what `state_dict` returned for the checkpoint.
        """

    def mark(self) -> None:  # noqa: B027
        """Remember the place before the next batch. A resume goes there first, and checks that batch."""

    def state_dict(self, cursor: Cursor) -> Any:
        """What this rank needs besides the cursor to go on."""
        return None


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
