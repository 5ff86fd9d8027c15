"""Runs one group of workers until it finishes or fails, and finds out why it failed."""

import os
import re
import threading
import uuid
from collections.abc import Generator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import ray
import ray.train

from ...run.history import Row
from ...run.outcome import Outcome, shorten
from ...run.values import revive
from ..common.actor_deaths import NODE_DEATH_WAIT, outcome_of_death
from ..common.nodes import get_all
from ..common.scratch import Scratch
from ..coordinator.messages import Report
from ..coordinator.rendezvous import Rendezvous
from ..ray_compat import train_controller
from ..worker.context import AttemptContext
from ..worker.train_function import keep_artifacts
from .trainer import build_trainer, load_callbacks

_CONNECTION_ERROR = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.I)


class Workers:
    def __init__(self, context: AttemptContext, datasets: dict[str, Any]) -> None:
        self.outcome: Outcome | None = None
        """Why they failed, once `run` is over."""
        self.last_row: Row | None = None
        self._callbacks = load_callbacks(context.spec)
        self._context = replace(context, relay=context.relay or bool(self._callbacks))
        self._coordinator = context.coordinator
        self._job_scratch = context.open_job_scratch()
        self._scratch = Scratch(uuid.uuid4().hex[:8], self._job_scratch.path / "ray")
        self._trainer = build_trainer(self._context, datasets, self._callbacks, self._scratch.path)
        self._hooks = train_controller.Hooks(self._placed, self._before_shutdown)

    def run(self) -> Generator[Report, None, None]:
        """Train, yielding each report if they are relayed. Closing the generator ends the workers."""
        fitted: Future[BaseException | None] = Future()
        threading.Thread(target=self._fit, args=(fitted,), daemon=True, name="xtrain-controller").start()
        try:
            if self._context.relay:
                yield from self._relay(fitted)
            error = fitted.result()
        finally:
            self._hooks.cancel.set()
            fitted.result()
            self._coordinator.call(Rendezvous.remove_trial, self._context.trial)
            self._scratch.close()
            self._job_scratch.release()
        self.outcome = self._explain(error) if error else None

    def _fit(self, fitted: Future[BaseException | None]) -> None:
        try:
            train_controller.fit(self._trainer, self._hooks)
            fitted.set_result(None)
        except BaseException as error:
            fitted.set_result(error)

    def _relay(self, fitted: Future[Any]) -> Generator[Report, None, None]:
        pending = self._coordinator.submit(Rendezvous.next_report, self._context.trial, False)
        while not fitted.done():
            if wait([pending], timeout=0.1).done:
                report = pending.result()
                path = report.row.checkpoint
                checkpoint = (
                    ray.train.Checkpoint(f"{self._context.run_uri}/{path}") if path and self._callbacks else None
                )
                for callback in self._callbacks:
                    metrics = revive(report.metrics_by_rank)
                    callback.after_report(
                        run_context=self._trainer.train_run_context, metrics=metrics, checkpoint=checkpoint
                    )
                yield report
                pending = self._coordinator.submit(Rendezvous.next_report, self._context.trial, True)

    def _placed(self, placement_group: Any) -> None:
        self._coordinator.submit(Rendezvous.record_placement, self._context.trial, placement_group)

    def _before_shutdown(self, ranks: list[tuple[Any, str]]) -> None:
        """Find the cause of a failure. A rank that reports a broken connection may only have lost a peer that died."""
        if self._hooks.cancel.is_set() and self._context.spec.keep_artifacts:  # Tune has stopped or paused the trial
            ray.wait(
                [train_controller.call(actor, keep_artifacts) for actor, _ in ranks], num_returns=len(ranks), timeout=50
            )
        failure, last_row = self._coordinator.call(Rendezvous.remove_workers, self._context.trial)
        self.last_row = last_row or self.last_row
        lost_a_peer = failure and (failure.cause == "collective" or _CONNECTION_ERROR.search(failure.message))
        if (failure is None or lost_a_peer) and not self._hooks.cancel.is_set():
            failure = _first_death(ranks, NODE_DEATH_WAIT if lost_a_peer else 5) or failure
        self.outcome = failure
        if failure:  # else Ray waits up to 30 s for ranks that are stuck in a collective
            for actor, _ in ranks:
                ray.kill(actor)

    def _explain(self, error: BaseException) -> Outcome:
        cause = getattr(error, "controller_failure", error)
        if isinstance(error, ray.train.PreemptionError):
            ranks = error.preemption_info.preempted_ranks
            outcome = Outcome("preempted", f"the node of ranks {ranks} was drained", rank=min(ranks, default=None))
        elif self.outcome:
            outcome = self.outcome
        elif isinstance(cause, train_controller.DiedAtStartError):
            death = outcome_of_death(cause.__cause__ or cause)
            outcome = replace(death, message=f"as the workers started, {death.message}")
        elif "InsufficientClusterResources" in type(cause).__name__:
            outcome = Outcome("unschedulable", str(error), permanent=True)
        else:
            outcome = replace(Outcome.of(cause), cause="crashed", message=shorten(str(error), 2000))
        return replace(outcome, step=self.last_row.step if self.last_row else None)


def _first_death(ranks: list[tuple[Any, str]], timeout: float) -> Outcome | None:
    for rank, answer in enumerate(get_all([train_controller.call(actor, os.getpid) for actor, _ in ranks], timeout)):
        if isinstance(answer, Exception) and not isinstance(answer, ray.exceptions.GetTimeoutError):
            return outcome_of_death(answer, rank, ranks[rank][1])
    return None
