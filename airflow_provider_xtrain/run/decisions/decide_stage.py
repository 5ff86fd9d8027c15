"""Decides whether a Ray program's `fit()` starts, resumes or returns its stored result. It is a pure function."""

from dataclasses import dataclass
from typing import Literal

from ..journal.entries import NO_TRIAL, StageEntered
from ..journal.stage import Stage
from ..journal.state import State
from .decide import differences, how_to_allow, is_exempt, list_changes

_FIXED = ("kind", "search_space", "searcher", "scheduler", "metric", "metric_mode")
"""The settings that checkpoints or Tune's saved state depend on, so that no stage can resume after they change."""


@dataclass(frozen=True)
class StageDecision:
    action: Literal["start", "resume", "return", "start_over", "refuse"]
    reason: str
    """One sentence for the task's log."""


def decide_stage(state: State, wanted: StageEntered) -> StageDecision:
    """The first rule that fits wins."""
    title = f"Stage {wanted.number} ({wanted.name})"
    if wanted.number > len(state.stages):
        return StageDecision("start", f"{title} starts.")
    stage = state.stages[wanted.number - 1]
    attempt = state.attempts[-1]
    if stage.result is None and not stage.work.trials and not stage.work.kept():
        return StageDecision("start_over", f"{title} starts again, as no checkpoint was committed.")

    changes = differences(stage.settings, wanted.settings)
    fixed = {key: text for key, text in changes.items() if key.partition(".")[0] in _FIXED}
    guarded = {key: text for key, text in changes.items() if key in fixed or not is_exempt(key, attempt.may_change)}
    changed_stage = changed_since(state, stage)
    has_same_code = wanted.code and wanted.code == stage.code
    if changed_stage and (guarded or not has_same_code):
        reason = f"{title} starts over, as it may depend on stage {changed_stage}, which has trained since."
        return StageDecision("start_over", reason)

    if guarded and attempt.on_change == "restart":
        return StageDecision(
            "start_over", f"{title} starts over, as on_change='restart' asks: {list_changes(guarded)}."
        )
    if fixed or (guarded and attempt.on_change == "fail"):
        way_out = "Undo the change" if fixed else how_to_allow(guarded)
        return StageDecision(
            "refuse",
            f"{title} was started with other settings: {list_changes(guarded)}. {way_out}, or start this stage over "
            "with on_change='restart'.",
        )

    # Where nobody has edited the task, a change is a value that is new in each run, such as a temporary folder.
    was_edited = attempt.fingerprint != stage.fingerprint
    if stage.result is not None and not (changes and was_edited):
        return StageDecision("return", f"{title} has finished, so fit() returns its stored result.")
    return StageDecision("resume", f"{title} resumes {_progress(stage)}.")


def changed_since(state: State, stage: Stage) -> int | None:
    """The number of an earlier stage whose result has changed since this one was last entered."""
    earlier_stages = state.stages[: stage.number - 1]
    return next((earlier.number for earlier in earlier_stages if earlier.changed_at > stage.entered_at), None)


def _progress(stage: Stage) -> str:
    trials = stage.work.trials.values()
    if trials:
        finished = sum(trial.status == "finished" for trial in trials)
        return f"with {finished} of {len(trials)} started trials finished"
    kept = stage.work.kept(NO_TRIAL)
    return f"from step {kept[-1].step}" if kept else "from zero, as it has no checkpoint"
