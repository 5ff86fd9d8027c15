"""One start of a group of workers, up to its end and the cause of that."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray
import ray.train

from ...run.history import Row
from ...run.outcome import Outcome, shorten
from ...run.values import revive
from ..common.actor_deaths import NODE_VERDICT_WAIT, outcome_of_death
from ..common.scratch import Scratch
from ..coordinator.actor import Line
from ..coordinator.group import Report
from ..ray_compat import train_controller
from ..worker.context import AttemptContext
from ..worker.train_function import keep_artifacts
from .trainer import build_trainer, load_callbacks

_BROKEN_LINK = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe|DistNetworkError|DistBackendError", re.I)


class Workers:
    def __init__(self, brief: AttemptContext, datasets: dict[str, Any]) -> None:
        self.outcome: Outcome | None = None
        """Why they failed, once `run` is over."""
        self.last_row: Row | None = None
        self._callbacks = load_callbacks(brief.spec)
        self._brief = replace(brief, relay=brief.relay or bool(self._callbacks))
        assert isinstance(brief.ask, Line)
        self._line = brief.ask
        self._scratch = Scratch(f"ray-{brief.run_id}-{brief.attempt}-{brief.trial}")
        self._trainer = build_trainer(self._brief, datasets, self._callbacks, str(self._scratch.path))
        self._hooks = train_controller.Hooks(lambda group: self._line.send("placed", brief.trial, group), self._leaving)

    def run(self) -> Generator[Report, None, None]:
        """Train, yielding each report if they are relayed. Closing the generator ends the workers."""
        fitted: Future[BaseException | None] = Future()
        threading.Thread(target=self._fit, args=(fitted,), daemon=True, name="xtrain-controller").start()
        try:
            if self._brief.relay:
                yield from self._relay(fitted)
            error = fitted.result()
        finally:
            self._hooks.cancel.set()
            fitted.result()
            self._line("vacate", self._brief.trial)
            self._scratch.close()
        self.outcome = self._explain(error) if error else None

    def _fit(self, fitted: Future[BaseException | None]) -> None:
        try:
            train_controller.fit(self._trainer, self._hooks)
            fitted.set_result(None)
        except BaseException as error:
            fitted.set_result(error)

    def _relay(self, fitted: Future[Any]) -> Generator[Report, None, None]:
        taking = self._line.send("take", self._brief.trial, False)
        while not fitted.done():
            if ray.wait([taking], timeout=0.1)[0]:
                report: Report = ray.get(taking)
                path = report.row.checkpoint
                checkpoint = ray.train.Checkpoint(f"{self._brief.run_uri}/{path}") if path and self._callbacks else None
                for callback in self._callbacks:
                    metrics = revive(report.metrics_by_rank)
                    callback.after_report(
                        run_context=self._trainer.train_run_context, metrics=metrics, checkpoint=checkpoint
                    )
                yield report
                taking = self._line.send("take", self._brief.trial, True)

    def _leaving(self, ranks: list[tuple[Any, str]]) -> None:
        """Find the cause while the workers still stand. When one dies, its peers raise errors of their own."""
        if self._hooks.cancel.is_set() and self._brief.spec.keep_artifacts:  # Tune has stopped or paused the trial
            ray.wait(
                [train_controller.call(actor, keep_artifacts) for actor, _ in ranks], num_returns=len(ranks), timeout=50
            )
        failure, last_row = self._line("dismiss", self._brief.trial)
        self.last_row = last_row or self.last_row
        suspicious = failure is not None and _BROKEN_LINK.search(failure.message)
        if (failure is None or suspicious) and not self._hooks.cancel.is_set():
            failure = _first_death(ranks, NODE_VERDICT_WAIT if suspicious else 5) or failure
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
    pings = [train_controller.call(actor, os.getpid) for actor, _ in ranks]
    ray.wait(pings, num_returns=len(pings), timeout=timeout)
    for rank, ping in enumerate(pings):
        try:
            ray.get(ping, timeout=0)
        except ray.exceptions.GetTimeoutError:
            continue
        except ray.exceptions.RayError as error:
            return outcome_of_death(error, rank, ranks[rank][1])
    return None
