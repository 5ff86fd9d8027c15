"""What every process of an attempt is told, and its line to the ledger."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...run.entries import NO_TRIAL
from ...run.spec import Spec
from ...run.values import Json


@dataclass(frozen=True)
class AttemptContext:
    run_uri: str
    run_id: str
    attempt: int
    spec: Spec
    ask: Callable[..., Any]
    """Calls a method of the ledger by name, and waits for its answer."""

    trial: str = NO_TRIAL
    config: Json = field(default_factory=dict)
    relay: bool = False
    """Whether someone takes each report from the ledger."""
