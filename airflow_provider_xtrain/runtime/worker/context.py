"""What each process of an attempt needs to know of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from ...run.arguments.spec import Spec
from ...run.journal.entries import NO_TRIAL
from ...run.journal.folder import Run
from ...run.values import Json
from ..common.scratch import Scratch, job_scratch_name

P = ParamSpec("P")
T = TypeVar("T")


class CoordinatorCalls(Protocol):
    """A `CoordinatorClient`, or what takes its place in a script's process or in a run without a cluster."""

    def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(frozen=True)
class AttemptContext:
    run_uri: str
    run_id: str
    attempt: int
    spec: Spec
    coordinator: CoordinatorCalls
    trial: str = NO_TRIAL
    config: Json = field(default_factory=dict)
    relay: bool = False
    """Whether each report is passed on to Tune or to the user's callbacks, while the workers wait."""

    run_began: float = 0.0
    """When the first attempt was claimed, in Unix seconds."""

    stage: int = 0
    """The number of a Ray program's stage."""

    has_own_trainer: bool = False
    """Whether the user's code has built the trainer."""

    @classmethod
    def of(cls, run: Run, attempt: int, coordinator: CoordinatorCalls) -> AttemptContext:
        state = run.journal.state
        return cls(
            run.uri,
            state.run_id,
            attempt,
            state.claimed_spec,
            coordinator,
            config=state.claimed_spec.config,
            run_began=state.attempts[0].started,
            stage=state.stage_number,
        )

    def open_job_scratch(self) -> Scratch:
        """Open the job's folder on this node. Release it without closing it: it is removed when the job ends."""
        return Scratch(job_scratch_name(self.run_id, self.attempt))
