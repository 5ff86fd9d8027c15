"""The compact table of trials in the task's log."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence

from ...checkpoint.retention import rank_key
from ...run.arguments.spec import Spec
from ...run.failures.outcome import Outcome
from ...run.values import describe, flatten, plain
from ..common.process import say
from ..ray_compat.tune_controller import TrialView

ROWS = 10
_STATUS = {"TERMINATED": "finished", "ERROR": "errored"}


class TrialTable:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._began = time.monotonic()
        self._next = self._began + 10
        self._shown = ""
        self._tracebacks: set[str] = set()

    def show(self, trials: Iterable[TrialView], final: bool = False) -> None:
        now = time.monotonic()
        if final or now >= self._next:
            self._next = now + min(max(15, (now - self._began) / 10), 300)
            table = self._table(list(trials))
            if table != self._shown:
                self._shown = table
                say(table)

    def failed(self, trial: str, outcome: Outcome) -> None:
        """Each different traceback is shown once."""
        detail = "" if outcome.detail in self._tracebacks else f"\n{outcome.detail.rstrip()}"
        self._tracebacks.add(outcome.detail)
        say(f"Trial {trial} failed: {outcome.headline()}.{detail}")

    def _table(self, trials: Sequence[TrialView]) -> str:
        """Lists the running trials first, and then the best."""
        ordered = sorted(trials, key=lambda trial: (trial.status != "RUNNING", rank_key(trial.last_result, self._spec)))
        rows = [("trial", "status", "iteration", self._spec.metric or "", "values")]
        for trial in ordered[:ROWS]:
            result = flatten(trial.last_result)
            value = result.get(self._spec.metric or "", "")
            value = f"{value:.4g}" if isinstance(value, float) else str(value)
            iteration = str(result.get("training_iteration", 0))
            rows.append((trial.id, _status(trial), iteration, value, describe(plain(trial.config), most=5)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(map(_status, trials)).items())
        return "\n".join([f"Trials: {counts}", *lines])


def _status(trial: TrialView) -> str:
    return _STATUS.get(trial.status) or trial.status.lower()
