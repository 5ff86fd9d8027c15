"""Enforces `schedule_timeout` and `stall_timeout`, and says in the log what the job is waiting for."""

import time
from pathlib import Path

import ray

from ...run.arguments.resources import resource_demand
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome
from ...run.journal.entries import NO_TRIAL
from ...run.logs import ignoring
from ..common.controller_files import ControllerStatus, write_value
from ..common.process import say
from ..coordinator.client import CoordinatorClient
from ..coordinator.messages import JobProgress, Silence, TrainController
from ..coordinator.progress import Progress
from ..coordinator.rendezvous import Rendezvous
from ..ray_compat.core import draining_nodes, placement_groups_of_actors
from .gpu_metrics import GpuMetrics
from .hangs import Hangs


class Watchdog:
    def __init__(self, spec: Spec, coordinator: CoordinatorClient, status_file: Path) -> None:
        self._status_file = status_file
        self._phase = ("starting", "")
        self.step: int | None = None
        self.train_time: float | None = None
        self.controllers: dict[str, TrainController] = {}
        self.has_workers = False
        self._spec = spec
        self._coordinator = coordinator
        self._began = time.monotonic()
        self._next_waiting_note = 15.0
        self._hangs = Hangs(spec.stall_timeout, coordinator)
        self._gpu_metrics = GpuMetrics(coordinator)
        self._demand = resource_demand(spec)

    def check(self) -> Outcome | None:
        """Print the coordinator's log lines, and kill stalled workers. Returns an outcome if the job has to give up."""
        status = self._poll()
        self._gpu_metrics.read_if_due(status.trials_with_gpus)
        for trial, silence in status.silences.items():
            outcome = self._hangs.check(trial, silence, status.learned_limit)
            if outcome:
                return outcome
        if status.waiting is None and not self._spec.ray_script:
            seconds = time.monotonic() - self._began
            return self._hangs.check(NO_TRIAL, Silence(seconds, seconds, has_joined=False), status.learned_limit)
        waiting = status.waiting or 0
        if waiting > min(5, self._spec.schedule_timeout or 5) and self._record_placements():
            waiting = 0
        if waiting > 5:
            self._phase = ("waiting", self._shortage())
        elif status.is_training or status.waiting is None:
            self._phase = ("training", "")
        else:
            self._phase = ("starting", "")
        return self._check_wait(waiting)

    def check_while_stopping(self) -> None:
        """Keeps writing the status, because the driver kills a stopping controller that no longer does."""
        self._phase = ("stopping", "")
        self._poll()

    def _poll(self) -> JobProgress:
        status = self._coordinator.call(Progress.poll, draining_nodes(), self._phase[0] == "waiting")
        with ignoring(OSError):
            write_value(self._status_file, ControllerStatus(*self._phase, status.time_spent))
        self.step = status.step
        self.controllers = status.controllers
        self.train_time = status.train_time
        self.has_workers = status.is_training
        self._demand = status.demand
        for line in status.log_lines:
            say(line)
        return status

    def _record_placements(self) -> bool:
        """Ray Train tells of its placement group only once the workers' processes are up, which may take long."""
        placed = {group.actor_id for group in placement_groups_of_actors() if group.is_placed}
        trials = [trial for trial, controller in self.controllers.items() if controller.actor_id in placed]
        for trial in trials:
            self._coordinator.call(Rendezvous.record_placement, trial)
        return bool(trials)

    def _check_wait(self, waiting: float) -> Outcome | None:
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
        count, per_process = self._demand
        total = ray.cluster_resources()
        free = ray.available_resources()
        asked = ", ".join(f"{amount:g} {name}" for name, amount in per_process.items())
        present = ", ".join(f"{total.get(name, 0):g} {name} ({free.get(name, 0):g} free)" for name in per_process)
        return f"Asked for {count} x ({asked}); the cluster has {present}."
