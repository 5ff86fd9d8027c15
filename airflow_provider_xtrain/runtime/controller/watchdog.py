"""No silent hang: limits on waiting for resources and on making no progress."""

from __future__ import annotations

import time

import ray

from ...run.entries import NO_TRIAL
from ...run.outcome import Outcome, shorten
from ...run.spec import Spec
from ..common import startup
from ..common.process import say
from ..common.resources import demand
from ..coordinator.actor import Line, on_node
from ..coordinator.coordinator import Status
from ..coordinator.group import WorkerLocation
from ..worker.stacks import examine

WARN_OF_SILENCE = 3600.0
START_ALLOWANCE = 300.0
"""Added to stall_timeout for workers that are still importing and connecting."""


class Watchdog:
    def __init__(self, spec: Spec, line: Line) -> None:
        self.step: int | None = None
        self._spec = spec
        self._line = line
        self._began = time.monotonic()
        self._next_waiting_note = 15.0
        self._warned: set[str] = set()
        self._asked_to_start: float | None = None

    def workers_wanted(self) -> None:
        """Imports and checks are over, so waiting counts from here."""
        startup.resume_gc()
        self._asked_to_start = time.monotonic()

    def look(self) -> Outcome | None:
        """Relay the ledger's news and deal with stalls. Returns an outcome if the job has to give up."""
        draining = list(ray._private.state.state.get_draining_nodes())
        status: Status = self._line("status", draining)
        self.step = status.step
        for news in status.news:
            say(news)
        for trial, (silence, places) in status.silences.items():
            if outcome := self._judge_silence(trial, silence, places):
                return outcome
        if self._asked_to_start is None:
            return self._judge_silence(NO_TRIAL, time.monotonic() - self._began, [])
        return self._judge_wait(min(status.waiting, time.monotonic() - self._asked_to_start))

    def _judge_wait(self, waiting: float) -> Outcome | None:
        limit = self._spec.schedule_timeout
        if limit is not None and waiting > limit:
            return Outcome("unschedulable", f"no room within {limit:g} s (schedule_timeout). {self._shortage()}")
        if waiting < 1:
            self._next_waiting_note = 15.0
        elif waiting > self._next_waiting_note:
            self._next_waiting_note = waiting + min(waiting, 300)
            say(f"Waiting for resources, for {waiting:.0f} s now. {self._shortage()}")
        return None

    def _shortage(self) -> str:
        count, each = demand(self._spec)
        total, free = ray.cluster_resources(), ray.available_resources()
        asked = ", ".join(f"{amount:g} {name}" for name, amount in each.items())
        there = ", ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in each)
        return f"Asked for {count} x ({asked}); the cluster has {there}."

    def _judge_silence(self, trial: str, silence: float, places: list[WorkerLocation]) -> Outcome | None:
        limit = self._spec.stall_timeout
        if limit is None:
            if silence < WARN_OF_SILENCE:
                self._warned.discard(trial)
            elif trial not in self._warned:
                self._warned.add(trial)
                say(f"No report for an hour. If that is a hang, set stall_timeout.\n{_stacks(places, kill=False)}")
        elif not places and silence > limit + START_ALLOWANCE:
            return Outcome("stall", f"imports, the datasets or the workers' start hung for {silence:.0f} s")
        elif places and silence > limit:
            message = f"no progress for {limit:g} s (stall_timeout)"
            outcome = Outcome("stall", message, shorten(_stacks(places, kill=False)))
            say(f"Stall: {message}.\n{outcome.detail}")
            self._line("failed", trial, outcome)  # before the kill, which would otherwise pass for the cause
            _stacks(places, kill=True)
        return None


def _stacks(places: list[WorkerLocation], kill: bool) -> str:
    task = ray.remote(num_cpus=0, max_retries=0)(examine)
    answers = [task.options(scheduling_strategy=on_node(at.node)).remote(at.pid, at.stacks_file, kill) for at in places]
    ray.wait(answers, num_returns=len(answers), timeout=30)
    texts = []
    for rank, answer in enumerate(answers):
        try:
            texts.append(f"--- Rank {rank}\n{ray.get(answer, timeout=0)}")
        except ray.exceptions.RayError:
            texts.append(f"--- Rank {rank}\nIts node did not answer.")
    return "\n".join(texts)
