"""Decides whether a try starts, attaches, resumes or returns a result. It is a pure function of the run's state."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..arguments.metric_names import ask_for_mode, usual_mode
from ..arguments.spec import Spec
from ..journal.entries import NO_TRIAL
from ..journal.state import State
from ..values import Json

Action = Literal["start", "return", "new_generation", "refuse", "wait", "attach", "replace", "resume", "reopen"]
JobStatus = Literal["live", "gone", "unreachable", "submitting"]
"""What is known of the newest attempt's job. A fresh heartbeat makes it live even if the cluster does not answer."""

_IN_IDENTITY = ("entrypoint", "script", "ray_script", "args", "resume_from_checkpoint", "datasets", "inputs", "config")


@dataclass(frozen=True)
class Try:
    """One execution of the task by Airflow."""

    spec: Spec
    fingerprint: str
    number: int = 1
    clears: int = 0
    """`max_tries - retries`: it stays the same over automatic retries, and rises when the task is cleared."""

    on_change: str = "fail"
    may_change: Sequence[str] = ()
    dag_run: str = ""
    """Identifies the DAG run. One that was deleted and triggered again repeats its id and its try numbers."""

    deadline: float | None = None
    """When the task's `execution_timeout` passes, in Unix seconds."""

    tries_left: bool | None = None
    """Whether Airflow will retry if this try fails. None outside Airflow."""

    on_finished: str = "restart"
    task_path: str = ""
    """The task instance's folder inside that of its DAG run, such as "train/3". Empty outside Airflow."""

    dag_run_id: str = ""
    run_date: float | None = None
    """The DAG run's logical date, or else its `run_after`, in Unix seconds."""

    mapped: dict[str, str] = field(default_factory=dict)
    """A digest of each value that the task instance was mapped over, by its name."""

    item_name: str = ""
    """A digest of the task instance's rendered `map_index_template`."""


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    """One sentence for the task's log."""


def decide(state: State, job: JobStatus, this: Try) -> Decision:
    """Decides what this try does. The first rule that fits wins."""
    attempt = state.attempt
    if _lacks_a_mode(this.spec, state.spec):
        return Decision("refuse", ask_for_mode(this.spec.metric or ""))
    if attempt is None or state.spec is None:
        return Decision("start", "Starting: nothing is stored for this run yet.")
    delivered = state.delivered
    if delivered:
        is_uncleared = (this.clears, this.dag_run) == (delivered.clears, delivered.dag_run)
        if is_uncleared and this.number > delivered.try_number:
            return Decision("return", f"Returning the result again: try {delivered.try_number} finished training.")
        if this.on_finished != "resume":
            return Decision(
                "new_generation",
                "Starting a new generation: this run had finished, and it stays as it is. To go on with a finished run "
                "instead, set on_finished='resume'.",
            )
    changed = _decide_on_changes(state.spec, attempt.mapped, this)
    if changed and (changed.action != "refuse" or _has_work_to_protect(state, job)):
        had_bad_input = attempt.outcome and attempt.outcome.cause == "bad_input"
        was_corrected = had_bad_input and state.spec.search() != this.spec.search()
        if was_corrected and state.trials:  # Tune's saved state still holds the wrong search
            return Decision("new_generation", "Starting a new generation: the sweep's search was corrected.")
        return changed
    # A plain retry takes a result that nobody has taken. Outside Airflow there are no retries.
    asks_for_more = state.delivered or this.tries_left is None or attempt.fingerprint != this.fingerprint
    if state.result is not None and this.on_finished == "resume" and asks_for_more:
        return Decision("reopen", "Going on with this run, which had finished, as on_finished='resume' asks.")
    reopening = state.pending_reopening
    if reopening:
        because = "" if reopening["rewound_to"] is None else ", as it was rewound"
        return Decision("resume", f"{_resuming(state)}{because}.")
    if state.result is not None:
        return Decision("return", f"Returning the result: attempt {attempt.number} finished while nobody watched.")
    if attempt.outcome:
        return Decision("resume", f"{_resuming(state)}: attempt {attempt.number} ended ({attempt.outcome.headline()}).")
    if job == "unreachable":
        return Decision("wait", f"Waiting for the cluster to answer: attempt {attempt.number} may still be training.")
    if job == "submitting":
        return Decision("wait", f"Waiting for the job of attempt {attempt.number}, which another try has just claimed.")
    if job == "gone":
        return Decision("resume", f"{_resuming(state)}: the job of attempt {attempt.number} is gone.")
    if attempt.fingerprint == this.fingerprint:
        return Decision("attach", f"Attaching to attempt {attempt.number}: its job {attempt.job_id} is still running.")
    return Decision(
        "replace", f"{_resuming(state)}: attempt {attempt.number} runs other code or settings, and is being stopped."
    )


def _lacks_a_mode(spec: Spec, stored: Spec | None) -> bool:
    """Whether `metric` needs a `metric_mode`. It does not in a run that already ranks by it in the same way."""
    if spec.metric is None or spec.metric_mode or usual_mode(spec.metric):
        return False
    return stored is None or (stored.metric, stored.mode) != (spec.metric, spec.mode)


def _has_work_to_protect(state: State, job: JobStatus) -> bool:
    """If the run has none, a changed `entrypoint` or `config` is accepted, so that a typo can be fixed."""
    running = state.is_live(len(state.attempts)) and job != "gone"
    return running or state.result is not None or state.has_work


def _decide_on_changes(stored: Spec, stored_mapped: dict[str, str], this: Try) -> Decision | None:
    fixed = differences(stored.search(), this.spec.search())
    has_more_samples = stored.sweep and this.spec.sweep and this.spec.sweep.num_samples > stored.sweep.num_samples > 0
    if has_more_samples and this.on_finished == "resume":
        del fixed["num_samples"]
    free = differences(stored.identity(), this.spec.identity())
    free |= _mapped_differences(stored_mapped, this.mapped)
    free = {key: text for key, text in free.items() if not is_exempt(key, this.may_change)}
    if not fixed and (not free or this.on_change == "resume"):
        return None
    listed = list_changes({**fixed, **free})
    if this.on_change == "restart":
        return Decision("new_generation", f"Starting a new generation, as on_change='restart' asks: {listed}.")
    if fixed:
        way_out = "A sweep's search cannot change midway. Undo the change"
        if has_more_samples and fixed.keys() == {"num_samples"}:
            way_out = "Undo the change, or draw the further trials with on_finished='resume'"
    else:
        way_out = how_to_allow(free)
    return Decision(
        "refuse",
        f"This run was started with other settings: {listed}. {way_out}, or start over with on_change='restart'.",
    )


def how_to_allow(changes: dict[str, str]) -> str:
    keys = [key.removeprefix("config.") for key in changes][:10]
    return f"Undo the change, or go on from the checkpoints with may_change={keys} or on_change='resume'"


def list_changes(changes: dict[str, str]) -> str:
    texts = list(changes.values())
    if len(texts) > 10:
        texts[10:] = [f"and {len(texts) - 10} more"]
    return "; ".join(texts)


def differences(old: Json, new: Json) -> dict[str, str]:
    """Returns a line of text for each key whose value has changed."""

    def show(values: Json, key: str) -> str:
        if key not in values:
            return "unset"
        return json.dumps(_as_a_form_sends(values[key]), sort_keys=True)

    changes = {}
    for key in old | new:
        was = show(old, key)
        now = show(new, key)
        if was != now:
            changes[key] = f"{key} was {was[:200]}, is {now[:200]}"
    return changes


def _mapped_differences(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Changes of the mapped values that `Spec.identity` does not hold. Early claims recorded none."""
    if not old:
        return {}
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {
        key: f"{key}, which the task is mapped over, has another value at this map index"
        for key in changed
        if key.partition(".")[0] not in _IN_IDENTITY
    }


def _as_a_form_sends(value: Any) -> Any:
    """Turns whole floats into ints, because Airflow's trigger form sends 1.0 back as 1."""
    if isinstance(value, dict):
        return {key: _as_a_form_sends(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_a_form_sends(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_exempt(key: str, may_change: Sequence[str]) -> bool:
    names = list(may_change)
    names += [f"config.{name}" for name in may_change]
    names += [f"{prefix}.{name}" for prefix in ("params", "task_group") for name in may_change]
    names += [f"args.{name.lstrip('-')}" for name in may_change]
    return any(key == name or key.startswith(f"{name}.") for name in names)


def _resuming(state: State) -> str:
    if state.stages:
        finished = sum(stage.result is not None for stage in state.stages)
        return f"Running the program again, with {finished} of {len(state.stages)} started stages finished"
    if state.trials:
        finished = sum(trial.status == "finished" for trial in state.trials.values())
        return f"Resuming the sweep, with {finished} of {len(state.trials)} started trials finished"
    kept = state.kept(NO_TRIAL)
    if kept:
        return f"Resuming from step {kept[-1].step}"
    return "Starting again, as no checkpoint was committed"
