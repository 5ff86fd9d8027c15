"""One call of `trainer.fit()`, during which reports and exceptions are passed on to Tune or the user's callbacks."""

import threading
import uuid
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from ...run.history import Row
from ...run.outcome import Outcome
from ...run.values import revive
from ..common.scratch import Scratch
from ..coordinator.messages import Report
from ..coordinator.rendezvous import Rendezvous
from ..ray_compat.core import remove_placement_groups_of
from ..ray_compat.train import cancel_resource_request, drop_helper_actors
from ..worker.context import AttemptContext, CoordinatorCalls
from ..worker.train_function import WorkerFailedError
from .restarts import Restarts, outcome_of_ray_error
from .trainer import build_trainer, load_callbacks


class Workers:
    def __init__(self, context: AttemptContext, datasets: dict[str, Any], cancel_file: Path | None = None) -> None:
        """Creating `cancel_file` ends them."""
        self.outcome: Outcome | None = None
        """Why they failed, once `run` is over."""
        self.last_row: Row | None = None
        self._callbacks = load_callbacks(context.spec)
        self._context = replace(context, relay=context.relay or bool(self._callbacks))
        self._coordinator = context.coordinator
        self._job_scratch = context.open_job_scratch()
        self._scratch = Scratch(uuid.uuid4().hex[:8], self._job_scratch.path / "ray")
        self._cancel_file = cancel_file or self._scratch.path / "cancel"
        in_controller = [Restarts(context, self._cancel_file), *([_ExceptionRelay(context)] if self._callbacks else [])]
        self._trainer = build_trainer(self._context, datasets, in_controller, self._scratch.path)
        drop_helper_actors(self._trainer)

    def run(self) -> Generator[Report, None, None]:
        """Train, yielding each report if they are relayed. Closing the generator ends the workers."""
        fitted: Future[BaseException | None] = Future()
        self._coordinator.call(Rendezvous.record_placement, self._context.trial)
        threading.Thread(target=self._fit, args=(fitted,), daemon=True, name="xtrain-fit").start()
        try:
            yield from self._relay()
        except BaseException:
            self._cancel_file.touch()
            raise
        finally:
            error = fitted.result()
            _, self.last_row = self._coordinator.call(Rendezvous.remove_trial, self._context.trial)
            was_killed = error is not None and not isinstance(error, ray.train.TrainingFailedError)
            release_resources(self._coordinator, self._context.trial, was_killed)
            self._scratch.close()
            self._job_scratch.release()
        self.outcome = outcome_of_ray_error(error) if error else None

    def _fit(self, fitted: Future[BaseException | None]) -> None:
        error = None
        try:
            self._trainer.fit()
        except BaseException as raised:
            error = raised
        try:
            self._coordinator.call(Rendezvous.relay, self._context.trial, None)
        finally:
            fitted.set_result(error)

    def _relay(self) -> Generator[Report, None, None]:
        run_context, is_first = self._trainer.train_run_context, True
        while event := self._coordinator.call(Rendezvous.next_relayed, self._context.trial, not is_first):
            is_first = False
            if isinstance(event, bytes):
                raised = cloudpickle.loads(event).items()
                errors = {rank: one.unwrap() if isinstance(one, WorkerFailedError) else one for rank, one in raised}
                for callback in self._callbacks:
                    callback.after_exception(run_context=run_context, worker_exceptions=errors)
                continue
            path = event.row.checkpoint
            checkpoint = ray.train.Checkpoint(f"{self._context.run_uri}/{path}") if path and self._callbacks else None
            for callback in self._callbacks:
                metrics = revive(event.metrics_by_rank)
                callback.after_report(run_context=run_context, metrics=metrics, checkpoint=checkpoint)
            yield event


class _ExceptionRelay(ray.train.UserCallback):  # type: ignore[misc]
    """Runs in Ray's controller actor. The user's callbacks stay in one process, so they need not be picklable."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self._context.coordinator.call(Rendezvous.relay, self._context.trial, cloudpickle.dumps(worker_exceptions))


def release_resources(coordinator: CoordinatorCalls, trial: str, was_killed: bool) -> None:
    """Ray's controller has ended. If it was killed, its placement group would stay until the job's end."""
    if (controller := coordinator.call(Rendezvous.remove_controller, trial)) and was_killed:
        cancel_resource_request(controller.run_id)
        remove_placement_groups_of(controller.actor_id)
