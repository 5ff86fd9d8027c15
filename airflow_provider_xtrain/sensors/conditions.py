"""What sensors look for in a run."""

import time
from dataclasses import dataclass

from ..checkpoint.retention import best_of, score
from ..run.arguments.spec import Spec
from ..run.decisions.result import result_of
from ..run.errors import InputError
from ..run.journal.entries import Checkpoint, Pin
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.leases.status import read_status
from ..run.values import Json

_LONGEST_START = 600.0
_OVER = ("failed", "upstream_failed", "skipped", "removed", "success")


@dataclass(frozen=True)
class CheckpointCondition:
    """What a checkpoint must meet. Airflow stores these field names for a deferred sensor."""

    min_step: int | None = None
    metric: str | None = None
    metric_mode: str = "min"
    threshold: float | None = None

    def choose(self, state: State) -> Checkpoint | None:
        """Among the checkpoints that qualify, the best by `metric`. With no metric, the latest."""
        fitting = [kept for kept in state.kept() if self.min_step is None or kept.step >= self.min_step]
        if self.metric is None:
            return max(reversed(fitting), key=lambda checkpoint: checkpoint.index, default=None)
        ranking = Spec("", metric=self.metric, metric_mode=self.metric_mode)
        best = best_of(fitting, ranking)
        if best is None or self.threshold is None:
            return best
        needed = score({self.metric: self.threshold}, ranking)
        reached = score(best.metrics, ranking)
        if needed is None or reached is None or reached < needed:
            return None
        return best


def find_in_run(run: Run, wanted: CheckpointCondition | None, task_state: str | None) -> Json | None:
    """The run's result, or the wanted checkpoint. None if it may still come; an `InputError` if it will not.

    `task_state` is the training task's state, if Airflow knows that task. It takes priority over the journal, which
    learns of a clear only when the next try starts.
    """
    state = run.journal.read()
    if state.delivered and task_state not in (None, *_OVER):
        return None
    if wanted is None and state.result is not None:
        return result_of(run)
    pinned = _pin(run, wanted) if wanted else None
    if pinned:
        found = {"checkpoint": run.uri_of(pinned.path), "step": pinned.step, "metrics": pinned.metrics}
        return {"run_uri": run.uri, **found, "trial_id": pinned.trial or None}
    if state.result is not None:
        kept = ", ".join(str(checkpoint.step) for checkpoint in state.kept()[-10:]) or "none"
        raise InputError(f"The run {run.uri} finished with no checkpoint that meets {wanted}. Steps kept: {kept}.")
    if task_state in _OVER and not _has_live_job(run):  # a job can outlive its task
        message = f"The training task is over (state {task_state}), and {run.uri} holds no finished run."
        if not state.attempts:
            message += " If it did train, give this sensor the same `storage`."
        raise InputError(message)
    if task_state is None and state.gave_up:
        raise InputError(f"The run {run.uri} failed with no retry left: {state.gave_up}")
    return None


def _has_live_job(run: Run) -> bool:
    attempt = run.journal.state.attempt
    if attempt is None:
        return False
    status = read_status(run)
    return status == "running" or (status == "starting" and time.time() - attempt.started < _LONGEST_START)


def _pin(run: Run, wanted: CheckpointCondition) -> Checkpoint | None:
    """Choose a checkpoint and pin it in one journal append, so that no commit can drop it in between."""
    chosen = None

    def make_entry(state: State) -> Pin | None:
        nonlocal chosen
        chosen = wanted.choose(state)
        if chosen is None or chosen.path in state.pins:
            return None
        return Pin(chosen.path)

    run.journal.append(make_entry)
    return chosen
