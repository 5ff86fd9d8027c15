"""What each process of an attempt needs to know of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...run.entries import NO_TRIAL
from ...run.spec import Spec
from ...run.values import Json

if TYPE_CHECKING:  # the client imports Ray, which a `Loop` in a plain process does not need
    from ..coordinator.client import CoordinatorClient


@dataclass(frozen=True)
class AttemptContext:
    run_uri: str
    run_id: str
    attempt: int
    spec: Spec
    coordinator: CoordinatorClient
    trial: str = NO_TRIAL
    config: Json = field(default_factory=dict)
    relay: bool = False
    """Whether each report is passed on to Tune or to the user's callbacks, while the workers wait."""
