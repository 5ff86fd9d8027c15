"""Applies `stall_timeout`: it ends workers that hang, and names the rank that the others wait for."""

from ...run.arguments.checks import AUTO
from ...run.failures.outcome import Outcome
from ..common.process import say
from ..coordinator.client import CoordinatorClient
from ..coordinator.health import Health
from ..coordinator.messages import Silence
from ..worker.hang_report import describe_stacks, kill_all, stacks_of, with_hung_rank

WARN_OF_SILENCE = 3600.0
START_ALLOWANCE = 300.0
"""Seconds that are added to stall_timeout while workers are still importing and connecting."""


class Hangs:
    def __init__(self, stall_timeout: float | str | None, coordinator: CoordinatorClient) -> None:
        self._stall_timeout = stall_timeout
        self._coordinator = coordinator
        self._warned: set[str] = set()

    def check(self, trial: str, silence: Silence, learned_limit: float) -> Outcome | None:
        """Returns an outcome if the job has to give up. Workers that it kills are restarted like any others."""
        limit = self._stall_timeout
        if isinstance(limit, (int, float)):
            if not silence.has_joined and silence.without_progress > limit + START_ALLOWANCE:
                seconds = silence.without_progress
                return Outcome("stall", f"imports, the datasets or the workers' start hung for {seconds:.0f} s")
            if silence.has_joined and silence.without_progress > limit:
                self._end_workers(trial, f"no progress for {limit:g} s (stall_timeout)")
        elif limit == AUTO and silence.has_joined and silence.without_work > learned_limit:
            self._end_workers(trial, f"no progress and no work for {learned_limit:.0f} s (stall_timeout='auto')")
        else:
            self._warn_of_long_silence(trial, silence)
        return None

    def _end_workers(self, trial: str, message: str) -> None:
        view = self._coordinator.call(Health.view, trial)
        if view is None:
            return
        stacks = stacks_of(view.locations)
        cannot_tell = set(range(len(stacks))) - view.sending_status - view.returned
        if self._stall_timeout == AUTO and any(stacks[rank].is_busy for rank in cannot_tell):
            self._coordinator.call(Health.record_work, trial)
            return
        outcome = with_hung_rank(Outcome("stall", message), view, stacks)
        # Recorded before the kill, which would otherwise be taken for the cause.
        if self._coordinator.call(Health.record_hang, trial, view, outcome):
            say(f"Ending the workers: {outcome.headline()}.\n{outcome.detail}")
            kill_all(view.locations)

    def _warn_of_long_silence(self, trial: str, silence: Silence) -> None:
        if silence.without_progress < WARN_OF_SILENCE:
            self._warned.discard(trial)
        elif trial not in self._warned:
            self._warned.add(trial)
            view = self._coordinator.call(Health.view, trial)
            stacks = describe_stacks(stacks_of(view.locations), None) if view else ""
            say(f"No progress for an hour. If that is a hang, set stall_timeout to a time.\n{stacks}")
