"""Decides what follows a failure, and which node is to blame. It is a pure function of the run's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..failures.causes import Cause
from ..failures.outcome import Outcome
from ..journal.entries import NO_TRIAL, Restart
from ..journal.state import Attempt, State
from ..values import Json

DEFAULT_RESTARTS = 3
"""Without `max_failures`, workers are restarted this often since a new step was last committed."""

MOST_DEFAULT_RESTARTS = 50
"""Code that reports no `step` seems to get further with every save, even if it repeats its work."""

PREEMPTIONS_WITHOUT_PROGRESS = 5
"""A try fails when this many of its attempts in a row were preempted before they stored any work."""

MOST_PREEMPTIONS = 100
"""The limit for one try. Code that does not resume seems to get further with every save, though it repeats its work."""

TRY_ENDS = "This try ends"
SAME_FAILURE_LIMIT = 3
STUCK = f"That is {SAME_FAILURE_LIMIT} attempts in a row with this error at this step"
REPEATABLE: tuple[Cause, ...] = ("user_error", "out_of_memory", "bad_input")
_NEVER_RESTARTED: tuple[Cause, ...] = ("finished", "stopped", "unschedulable")
_NODE_FAULTS: dict[Cause, str] = {"gpu_fault": "GPU fault", "stall": "hang", "collective": "hang", "crashed": "crash"}
"""The causes for which a node can be to blame. A collective's error has a node only if a rank there hung."""


@dataclass(frozen=True)
class FailureDecision:
    action: Literal["restart", "next_attempt", "fail_try", "fail_for_good"]
    """`restart` starts new workers in the same job, and `next_attempt` a new job in the same try."""

    reason: str
    bad_node: Json | None = None
    """A node that gets none of the run's workers from now on."""

    node_reason: str = ""


@dataclass(frozen=True)
class _Fault:
    kind: str
    node: str
    rank: int | None
    step: int | None
    training: tuple[int, str]
    """The stage's id and the trial. Different trials may well crash at different steps for reasons of their own."""


def decide_on_failure(state: State, outcome: Outcome, max_failures: int | None, trial: str) -> FailureDecision:
    """Decide on a failure of the live attempt's workers, which the journal does not have yet."""
    node_reason = _why_node_is_bad(state, outcome, trial)
    bad_node = outcome.node if node_reason else None
    if outcome.permanent:
        return FailureDecision("fail_for_good", "no retry can fix it")
    why_not = _why_not_restart(state, outcome, max_failures, trial)
    if why_not:
        return FailureDecision("fail_try", why_not, bad_node, node_reason)
    reason = "a fault of the infrastructure" if outcome.remedy == "restart" else "as max_failures allows"
    return FailureDecision("restart", reason, bad_node, node_reason)


def decide_on_ended_attempt(state: State) -> FailureDecision:
    """Decide on the newest attempt, which has ended unfinished."""
    outcome = state.attempts[-1].outcome
    assert outcome is not None
    if _is_stuck(state.attempts):
        return FailureDecision("fail_for_good", STUCK)
    if outcome.permanent:
        return FailureDecision("fail_for_good", "no retry can fix it")
    if outcome.cause == "preempted" and not state.attempts[-1].stop_requested:
        return _after_preemption(state.attempts)
    return FailureDecision("fail_try", "a retry may help")


def nodes_to_avoid(state: State) -> set[str]:
    """The ids of the nodes that are left out, and of those that have failed twice at one and the same step.

    Only workers on another node can show whether the second kind of fault is the node's or the code's.
    """
    faults = _faults(state)
    avoided = {node for node in _left_out(state) if not _is_cleared(node, faults)}
    for place, fault in enumerate(faults):
        is_repeated = any(_is_repeat(fault, earlier) and earlier.step == fault.step for earlier in faults[:place])
        if is_repeated and not _is_the_codes(fault, faults, state):
            avoided.add(fault.node)
    return avoided


def committed_progress(state: State, trial: str) -> int:
    """The step of a trial's newest checkpoint. For `NO_TRIAL` in a sweep, the sum over all trials."""
    return sum(kept[-1].step for name, kept in state.checkpoints.items() if kept and trial in (NO_TRIAL, name))


def _after_preemption(attempts: list[Attempt]) -> FailureDecision:
    of_this_try = [attempt for attempt in attempts if attempt.try_number == attempts[-1].try_number]
    latest = of_this_try[-PREEMPTIONS_WITHOUT_PROGRESS:]
    if len(latest) == PREEMPTIONS_WITHOUT_PROGRESS and not any(attempt.advanced_at for attempt in latest):
        reason = f"{TRY_ENDS}: {len(latest)} attempts in a row were preempted before they committed anything."
        return FailureDecision("fail_try", reason)
    if len(of_this_try) >= MOST_PREEMPTIONS:
        return FailureDecision("fail_try", f"{TRY_ENDS}: it was preempted {len(of_this_try)} times.")
    reason = f"Attempt {len(attempts)} was preempted. That costs no retry: this try starts the next attempt."
    return FailureDecision("next_attempt", reason)


def _why_not_restart(state: State, outcome: Outcome, max_failures: int | None, trial: str) -> str:
    if outcome.cause in _NEVER_RESTARTED:
        return f"no restart follows the cause {outcome.cause!r}"
    restarts = state.attempts[-1].restarts
    earlier = [restart.progress for restart in restarts if (restart.stage, restart.trial) == (state.stage_id, trial)]
    if max_failures is not None:
        return f"max_failures is {max_failures}" if 0 <= max_failures <= len(earlier) else ""
    if outcome.remedy != "restart":
        return "it is not a fault of the infrastructure"
    if len(earlier) >= MOST_DEFAULT_RESTARTS:
        return f"the workers were restarted {len(earlier)} times"
    furthest = max([committed_progress(state, trial), *earlier])
    if furthest in earlier and len(earlier) - earlier.index(furthest) >= DEFAULT_RESTARTS:
        return f"{DEFAULT_RESTARTS} restarts have led to no new checkpoint"
    return ""


def _why_node_is_bad(state: State, outcome: Outcome, trial: str) -> str:
    """Empty if the node is not to blame, or is left out already."""
    fault = _fault_of(outcome, state.stage_id, trial)
    if fault is None or fault.node in _left_out(state):
        return ""
    faults = [*_faults(state), fault]
    if _is_the_codes(fault, faults, state):
        return ""
    if outcome.cause == "gpu_fault":
        return "it had a GPU fault"
    for earlier in faults[:-1]:
        if _is_repeat(fault, earlier) and earlier.step != fault.step and not _is_the_codes(earlier, faults, state):
            return f"it had a {earlier.kind} and then a {fault.kind}, at different steps"
    return ""


def _is_repeat(fault: _Fault, earlier: _Fault) -> bool:
    return fault.node == earlier.node and fault.training == earlier.training


def _is_cleared(node: str, faults: Sequence[_Fault]) -> bool:
    """Whether each of the node's faults has since come at the same step on another node."""
    own = {(fault.kind, fault.step) for fault in faults if fault.node == node}
    elsewhere = {(fault.kind, fault.step) for fault in faults if fault.node != node}
    return bool(own) and own <= elsewhere


def _left_out(state: State) -> set[str]:
    return {entry["node"]["id"] for entry in state.left_out_nodes}


def _is_the_codes(fault: _Fault, faults: Sequence[_Fault], state: State) -> bool:
    """Whether such a fault has followed its step or its rank to another node."""
    first_here = next(place for place, other in enumerate(faults) if other.node == fault.node)
    for place, other in enumerate(faults):
        if other.kind != fault.kind or other.node == fault.node:
            continue
        # One unrelated fault of this rank, long ago, must not excuse every node that it lands on later.
        has_moved_with_rank = other.rank == fault.rank and (place > first_here or other.node in _left_out(state))
        if other.step == fault.step or has_moved_with_rank:
            return True
    return False


def _faults(state: State) -> list[_Fault]:
    """The failures of all attempts for which a node may be to blame, oldest first."""
    faults = []
    for attempt in state.attempts:
        faults += [_fault_of(restart, restart.stage, restart.trial) for restart in attempt.restarts]
        if attempt.outcome:
            faults.append(_fault_of(attempt.outcome, state.stage_id, NO_TRIAL))
    return [fault for fault in faults if fault]


def _fault_of(failure: Restart | Outcome, stage_id: int, trial: str) -> _Fault | None:
    if not failure.node or failure.cause not in _NODE_FAULTS:
        return None
    return _Fault(_NODE_FAULTS[failure.cause], failure.node["id"], failure.rank, failure.step, (stage_id, trial))


def _is_stuck(attempts: list[Attempt]) -> bool:
    def signature(attempt: Attempt) -> tuple[object, ...]:
        outcome = attempt.outcome or Outcome("lost", "")
        return outcome.cause, outcome.message, outcome.step, attempt.fingerprint

    last = [signature(attempt) for attempt in attempts[-SAME_FAILURE_LIMIT:]]
    return len(last) == SAME_FAILURE_LIMIT and len(set(last)) == 1 and last[0][0] in REPEATABLE
