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
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ...run.failures.outcome import Outcome
from ...run.history.rows import Row
from ...run.values import revive
from ..common.scratch import Scratch
from ..coordinator.messages import Report
from ..coordinator.relay import Relay
from ..coordinator.rendezvous import Rendezvous
from ..ray_compat.core import remove_placement_groups_of
from ..ray_compat.fit_calls import rays_own
from ..ray_compat.train import cancel_resource_request, copy_of_trainer
from ..worker.context import AttemptContext, CoordinatorCalls
from ..worker.failure import WorkerFailedError
from ..worker.train_function import Work, run_on_worker
from .restarts import Restarts, outcome_of_ray_error, was_ended_on_purpose


class Workers:
    def __init__(self, context: AttemptContext, trainer: Any, work: Work, cancel_file: Path | None = None) -> None:
        """The trainer is left as it is. Creating `cancel_file` ends the workers."""
        self.outcome: Outcome | None = None
        """Why the workers failed, once `run` is over."""
        self.lost_controller = False
        self.errors: dict[int, Exception] = {}
        """What the ranks raised when they last failed."""
        self.last_row: Row | None = None
        self.return_value: Any = None
        callbacks = trainer.run_config.callbacks
        self._callbacks = [callback for callback in callbacks if isinstance(callback, ray.train.UserCallback)]
        self._context = replace(context, relay=context.relay or bool(self._callbacks))
        self._coordinator = context.coordinator
        self._job_scratch = context.open_job_scratch()
        self._scratch = Scratch(uuid.uuid4().hex[:8], self._job_scratch.path / "ray")
        self._cancel_file = self._scratch.path / "cancel"  # creating the caller's would end a Ray program too
        cancel_files = [file for file in (self._cancel_file, cancel_file) if file]
        self._run_context = trainer.train_run_context
        in_controller = [callback for callback in callbacks if not isinstance(callback, ray.train.UserCallback)]
        in_controller += [Restarts(context, cancel_files), _ExceptionRelay(context)]
        run_config = replace(
            trainer.run_config,
            storage_path=str(self._scratch.path),
            storage_filesystem=None,
            callbacks=in_controller,
            checkpoint_config=None,
            # `Restarts` decides whether Ray may start the workers again.
            failure_config=ray.train.FailureConfig(max_failures=-1, max_preemption_failures=-1),
            logging_config=ray.train.LoggingConfig(log_level="WARNING"),
        )
        worker_context = self._context
        storage = self._scratch.path
        self._trainer = copy_of_trainer(trainer, lambda: run_on_worker(worker_context, storage, work), run_config)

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
        if error:
            self.outcome = outcome_of_ray_error(error)
            self.lost_controller = not was_ended_on_purpose(error)

    def _fit(self, fitted: Future[BaseException | None]) -> None:
        error = None
        try:
            result = rays_own(DataParallelTrainer.fit)(self._trainer)
            self.return_value = getattr(result, "return_value", None)
        except BaseException as raised:
            error = raised
        try:
            self._coordinator.call(Relay.send, self._context.trial, None)
        finally:
            fitted.set_result(error)

    def _relay(self) -> Generator[Report, None, None]:
        run_context = self._run_context
        is_first = True
        while True:
            event = self._coordinator.call(Relay.receive, self._context.trial, not is_first)
            if not event:
                return
            is_first = False
            if isinstance(event, bytes):
                raised = cloudpickle.loads(event).items()
                self.errors = {rank: _users_exception(error) for rank, error in raised}
                for callback in self._callbacks:
                    callback.after_exception(run_context=run_context, worker_exceptions=self.errors)
                continue
            checkpoint = None
            if event.row.checkpoint and self._callbacks:
                checkpoint = ray.train.Checkpoint(f"{self._context.run_uri}/{event.row.checkpoint}")
            for callback in self._callbacks:
                metrics = revive(event.metrics_by_rank)
                callback.after_report(run_context=run_context, metrics=metrics, checkpoint=checkpoint)
            yield event


def _users_exception(error: Exception) -> Exception:
    return error.unwrap() if isinstance(error, WorkerFailedError) else error


class _ExceptionRelay(ray.train.UserCallback):  # type: ignore[misc]
    """Runs in Ray's controller actor. The user's callbacks stay in one process, so they need not be picklable."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self._context.coordinator.call(Relay.send, self._context.trial, cloudpickle.dumps(worker_exceptions))


def release_resources(coordinator: CoordinatorCalls, trial: str, was_killed: bool) -> None:
    """Call this when Ray's controller has ended. A killed one's placement group would stay until the job's end."""
    controller = coordinator.call(Rendezvous.remove_controller, trial)
    if controller and was_killed:
        cancel_resource_request(controller.run_id)
        remove_placement_groups_of(controller.actor_id)
