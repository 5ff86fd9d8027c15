"""How an attempt ends: recording its outcome, and turning that into the task's result or error."""

import shlex
from collections.abc import Sequence

from ..errors import FencedError, InputError, XTrainError
from ..failures.causes import Cause, Remedy
from ..failures.left_out import explain_missing_file
from ..failures.outcome import Outcome
from ..history.rows import STEP_METRICS
from ..journal.entries import NO_TRIAL, Checkpoint, Delivered, Ended, GaveUp, NodeLeftOut, Restart
from ..journal.folder import Run, attempt_path
from ..journal.state import Attempt, State
from ..leases.heartbeat import is_fresh, read_heartbeat
from ..leases.secrets import delete_secrets
from ..values import Json, describe
from .failure_policy import (
    REPEATABLE,
    STUCK,
    FailureDecision,
    committed_progress,
    decide_on_ended_attempt,
    decide_on_failure,
)

_PATHS = ("checkpoint", "best_checkpoint", "trials_table", "artifacts")

_ADVICE: dict[Cause, str] = {
    "user_error": "Fix the code if need be.",
    "out_of_memory": "Ask for more memory or use less.",
    "stall": "Look at the stacks. If it was only waiting, set stall_timeout to a longer time, or to None.",
    "unschedulable": "Ask for less, add nodes, or raise schedule_timeout.",
    "credentials": "Forwarded keys are renewed only by a new attempt, so give the cluster an identity of its own.",
}
_VERDICTS: dict[Remedy, str] = {
    "restart": "This is a fault of the infrastructure, and new workers may get past it.",
    "retry": "A retry may help.",
    "person": "No retry can help. Fix that first.",
}


def result_of(run: Run) -> Json:
    """A finished run's result, with the paths in it as URIs."""
    state = run.journal.state
    if state.result is None:
        raise FencedError(f"{run.uri} was rewound, continued or deleted before its result was taken.")
    found = {key: run.uri_of(value) if key in _PATHS and value else value for key, value in state.result.items()}
    best = state.checkpoint_at(state.result.get("best_checkpoint"))
    return {
        "run_uri": run.uri,
        **found,
        "best_metrics": best and best.metrics,
        "best_step": best and best.step,
        "ended_early": state.result.get("ended_early", False),
        "attempt_count": len(state.attempts),
        "resumes": state.resumes,
        **cost_of(run),
    }


def cost_of(run: Run) -> Json:
    """Returns `seconds` and `gpu_hours` over all attempts. The hours are None if a job with GPUs recorded none."""
    state = run.journal.state
    heartbeats = [read_heartbeat(run.store, attempt.number) for attempt in state.attempts]
    seconds = sum(map(_seconds_of, state.attempts, heartbeats))
    gpu_seconds = [heartbeat.get("time_spent", {}).get("gpu_seconds") for heartbeat in heartbeats if heartbeat]
    gpu_hours = None
    if not state.claimed_spec.use_gpu or None not in gpu_seconds:
        gpu_hours = round(sum(filter(None, gpu_seconds)) / 3600, 6)
    return {"seconds": round(seconds, 1), "gpu_hours": gpu_hours}


def _seconds_of(attempt: Attempt, heartbeat: Json) -> float:
    """The end of a job that died is recorded only when someone notices, so its last heartbeat counts instead."""
    end: float = heartbeat.get("time", 0)
    if attempt.ended and (not heartbeat or is_fresh(heartbeat, at=attempt.ended)):
        end = attempt.ended
    return max(end - attempt.started, 0)


def deliver(run: Run, try_number: int, clears: int, dag_run: str = "") -> Json:
    """Return the result, and record which try did, so that a later try can tell a retry from a clear."""
    run.journal.append(lambda state: None if state.result is None else Delivered(try_number, clears, dag_run))
    return result_of(run)


def stopped_for_earlier_try(state: State, number: int, first_lease: int) -> bool:
    """Whether this try attached to a job that was already stopping, which should not cost it a retry."""
    outcome = state.attempts[number - 1].outcome
    return outcome is not None and outcome.watcher is not None and outcome.watcher < first_lease


def failure_of(state: State, number: int, tries_left: bool | None = None, run_uri: str = "RUN_URI") -> XTrainError:
    """The error for an attempt that ended unfinished. An `InputError` spends no retries."""
    outcome = state.attempts[number - 1].outcome
    assert outcome is not None
    if state.closed or len(state.attempts) > number:
        return FencedError(f"Attempt {number} is over ({outcome.headline()}), and another try has taken the run over.")
    detail = f"\n{outcome.detail.rstrip()}\n" if outcome.detail else ""
    message = (
        f"Attempt {number} did not finish.{detail}\nCause: {outcome.summary()}\n{advice(state, tries_left, run_uri)}"
    )
    if decide_on_ended_attempt(state).action == "fail_for_good":
        return InputError(message)
    return XTrainError(message)


def advice(state: State, tries_left: bool | None, run_uri: str = "RUN_URI") -> str:
    """What to do after the newest attempt failed, for the log and the tab. `tries_left` is None outside Airflow."""
    attempt = state.attempts[-1]
    kept = state.kept(NO_TRIAL)
    assert attempt.outcome is not None
    cause = attempt.outcome.cause
    decision = decide_on_ended_attempt(state)
    will_retry = tries_left and decision.action != "fail_for_good"
    sentences = [_VERDICTS[attempt.outcome.remedy], _ADVICE.get(cause, "")]
    if tries_left is False and attempt.outcome.remedy == "retry":
        del sentences[0]
    if decision.reason == STUCK:
        sentences = [f"{STUCK}, so no more retries are spent on it. Fix the cause first."]
    sentences.append(explain_missing_file(attempt.outcome, attempt.left_out))
    if attempt.hidden_stdlib_modules and attempt.outcome.step is None:
        sentences.append(hidden_modules_warning(attempt.hidden_stdlib_modules))
    has_diverged = cause == "diverged" or NO_TRIAL in state.diverged
    if has_diverged and not state.trials and not will_retry:  # a resume would go on with the diverged model
        return f"No retry can help. {how_to_rewind(state, run_uri)}"
    if _failed_on_resuming(state):
        sentences.append(f"It got no further than the checkpoint of step {kept[-1].step}, which may be the cause.")
        sentences.append(how_to_rewind(state, run_uri, before=kept[-1]))
    effect = _effect_of_next_try(state)
    if tries_left is None:
        sentences.append(f"Running the same command again {effect}.")
    elif will_retry:
        sentences.append(f"Airflow will retry, and that {effect}.")
    else:
        sentences.append(f"No try is left. Clearing the task {effect}.")
        if cause in REPEATABLE:
            sentences.append("A clear keeps the DAG run's params: to change one, trigger a new run.")
    return " ".join(filter(None, sentences))


def how_to_rewind(state: State, run_uri: str, before: Checkpoint | None = None) -> str:
    """Advice that names the checkpoint to go back to, with its metrics."""
    checkpoint = last_sound_checkpoint(state, before)
    if checkpoint is None:
        return (
            "No earlier checkpoint with a sound loss is kept. To start over, trigger a new run. "
            "keep_every_steps keeps more to go back to."
        )
    metrics = {name: value for name, value in checkpoint.metrics.items() if name not in STEP_METRICS}
    shown = f" ({describe(metrics, most=4)})" if metrics else ""
    command = f"xtrain rewind {shlex.quote(run_uri)} --step {checkpoint.step}"
    return (
        f"The last sound checkpoint is that of step {checkpoint.step}{shown}. "
        f"To go back, fix the cause, run `{command}` and clear the task."
    )


def last_sound_checkpoint(state: State, before: Checkpoint | None = None) -> Checkpoint | None:
    """The newest kept checkpoint from before the loss blew up, other than `before`."""
    for checkpoint in reversed(state.kept(NO_TRIAL)):
        if state.work.is_sound(checkpoint) and checkpoint != before:
            return checkpoint
    return None


def _effect_of_next_try(state: State) -> str:
    if state.stage and state.stage.result is not None:
        return "runs the program again, without training its finished stages"
    if state.trials:
        return "goes on with the sweep"
    kept = state.kept(NO_TRIAL)
    if kept:
        return f"resumes from step {kept[-1].step}"
    return "starts again, as there is no checkpoint"


def _failed_on_resuming(state: State) -> bool:
    """Whether the code failed before it had trained anything beyond an earlier attempt's checkpoint."""
    attempt = state.attempts[-1]
    kept = state.kept(NO_TRIAL)
    if state.stage and state.stage.result is not None:
        return False
    if not kept or attempt.outcome is None or kept[-1].path.startswith(attempt_path(attempt.number, "")):
        return False
    return attempt.outcome.cause in ("user_error", "crashed") and attempt.outcome.step in (None, kept[-1].step)


def hidden_modules_warning(files: Sequence[str]) -> str:
    names = ", ".join(files)
    return f"Rename {names} in code_dir: hiding a module of Python's standard library can crash Ray."


def record_outcome(run: Run, attempt: int, outcome: Outcome) -> None:
    """End an attempt, which also fences its job. The first outcome stands."""
    run.journal.append(lambda state: Ended(outcome, attempt=attempt) if state.is_live(attempt) else None)
    delete_secrets(run, attempt)


def record_giving_up(run: Run, attempt: int, error: XTrainError) -> None:
    """Tell sensors that no retry follows this attempt."""

    def make_entry(state: State) -> GaveUp | None:
        if state.closed or len(state.attempts) != attempt:
            return None
        outcome = state.attempts[-1].outcome
        return GaveUp(outcome.headline() if outcome else str(error)[:300])

    run.journal.append(make_entry)


def record_failure(
    run: Run, attempt: int, outcome: Outcome, max_failures: int | None, trial: str = NO_TRIAL
) -> FailureDecision:
    """Decide what follows a failure inside the attempt, and record the restart or the bad node."""
    decision = decide_on_failure(run.journal.read(), outcome, max_failures, trial)

    def restart(state: State) -> Restart:
        where = outcome.rank, outcome.step, outcome.node, state.stage_id
        return Restart(trial, outcome.cause, outcome.headline(), committed_progress(state, trial), *where)

    if decision.bad_node:
        left_out = NodeLeftOut(decision.bad_node, decision.node_reason)
        run.journal.append_as(attempt, lambda _: left_out)
    if decision.action == "restart":
        run.journal.append_as(attempt, restart)
    return decision
