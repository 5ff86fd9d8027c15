"""Starting the coordinator as a Ray actor, and calling it from any process of the job."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray

from ..common.nodes import on_node
from .coordinator import Coordinator

_NAMESPACE = "xtrain"

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class CoordinatorClient:
    """A call passes the method itself, so that mypy checks its arguments: `client.call(Commits.kept, trial)`."""

    actor: Any

    @classmethod
    def start(cls, run_uri: str, attempt: int, name: str) -> CoordinatorClient:
        """Start the actor on this node. This returns before it is up."""
        here = on_node(ray.get_runtime_context().get_node_id())
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": here}
        actor_class = ray.remote(**options)(Coordinator).options(name=name, namespace=_NAMESPACE)
        return cls(actor_class.remote(run_uri, attempt))

    @classmethod
    def find(cls, name: str) -> CoordinatorClient:
        return cls(ray.get_actor(name, _NAMESPACE))

    def call(self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait for the answer. Raises what the method raised."""
        try:
            return ray.get(self.actor.call.remote(method, *args, **kwargs))  # type: ignore[no-any-return]
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def submit(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """As `call`, without waiting."""
        return self.actor.call.remote(method, *args, **kwargs).future()  # type: ignore[no-any-return]
