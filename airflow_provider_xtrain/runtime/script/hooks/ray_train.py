"""Serves `ray.train` to code that imports it, without importing it for code that does not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...common.after_import import after_import
from ...worker.session import WorkerSession
from .reports import ScriptReports


@contextmanager
def serving_ray_train(session: WorkerSession, reports: ScriptReports | None = None) -> Iterator[None]:
    """Serve `ray.train` once it is imported. `reports` is None for a function that runs without a cluster."""
    with ExitStack() as stack:

        def serve() -> None:
            from .ray_train_api import serve_ray_train

            serve_ray_train(session, reports, stack)

        stack.enter_context(after_import("ray.train", serve))
        yield
