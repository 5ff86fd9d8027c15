"""Puts the coordinator's parts together, and routes each call to one of them. It is plain asyncio, without Ray.

A part gets the parts that it calls when it is made, so it can call only those that were made before it.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from ...run.journal.entries import NO_TRIAL, StageEntered, StageFinished
from ...run.journal.folder import Run
from ...run.logs import use_log_level_of_environment
from ...run.values import Json
from ..common.process import ACCESS
from .artifacts import Artifacts
from .commits import Commits
from .health import Health
from .metrics import Metrics
from .progress import Progress
from .progress_log import ProgressLog
from .relay import Relay
from .rendezvous import Rendezvous
from .resume import Resume
from .returns import Returns
from .run_writer import RunWriter
from .stopping import Stopping


class Coordinator:
    def __init__(self, run_uri: str, attempt: int) -> None:
        use_log_level_of_environment()
        self._writer = RunWriter(Run(run_uri, ACCESS), attempt)
        # This attempt's folder is left alone, as its controller may already have uploaded Tune's state.
        self._writer.clean_up_later(include_own=False)
        self._relay = Relay()
        self._rendezvous = Rendezvous(self._relay)
        self._log = ProgressLog()
        self._health = Health(self._writer, self._rendezvous, self._log)
        self._artifacts = Artifacts(self._writer)
        self._parts = self._make_parts()

    async def call(self, method: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        """Run a method such as `Commits.report` on the part that is of its class."""
        class_name = method.__qualname__.partition(".")[0]
        return await method(self._parts[class_name], *args, **kwargs)

    async def enter_stage(self, entry: StageEntered) -> None:
        """A Ray program has called `fit()`. The parts that know a training's settings and progress are made anew."""
        await self._writer.enter_stage(entry)
        self._parts = await self._writer.in_order(self._make_parts)

    async def leave_stage(self, result: Json | None) -> None:
        """`result` is None if the stage has not finished."""
        self._rendezvous.scheduling_ended()
        await self._rendezvous.remove_trial(NO_TRIAL)
        if result is not None:
            await self._writer.append(StageFinished(result))
        await self._writer.in_order(self._writer.flush)

    def _make_parts(self) -> dict[str, Any]:
        writer = self._writer
        rendezvous = self._rendezvous
        log = self._log
        metrics = Metrics(writer, rendezvous, log)
        resume = Resume(writer, rendezvous, log, metrics)
        commits = Commits(writer, rendezvous, self._relay, metrics, resume)
        progress = Progress(writer, rendezvous, log, self._relay, self._health, metrics)
        returns = Returns(writer, rendezvous, log, metrics, resume, commits)
        stopping = Stopping(rendezvous, log, commits)
        of_job = self, self._relay, rendezvous, self._health, self._artifacts
        of_stage = metrics, metrics.sweeps, resume, commits, progress, returns, stopping
        return {type(part).__name__: part for part in (*of_job, *of_stage)}
