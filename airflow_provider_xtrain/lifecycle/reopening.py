"""Makes a run resume from an earlier checkpoint, or go on after it has finished."""

from ..run.errors import InputError
from ..run.journal.entries import NO_TRIAL, Reopened
from ..run.journal.folder import Run
from ..run.journal.state import State, chosen_stage


def rewind(run: Run, step: int, stage: int | None = None) -> Reopened:
    """No file is deleted. `stage` is one of a Ray program's, by default the current one."""

    def make_entry(state: State) -> Reopened:
        if state.closed:
            raise InputError(f"{run.uri} has been replaced or deleted. Only a run's newest generation can be rewound.")
        state = chosen_stage(state, stage)
        if state.claimed_spec.sweep:
            raise InputError(
                "A sweep cannot be rewound. Give a trial's checkpoint to a new run as resume_from_checkpoint."
            )
        if state.is_live(len(state.attempts)):
            raise InputError(f"{run.uri} is still training. Mark its task as failed, or run `xtrain stop`, first.")
        kept = state.kept(NO_TRIAL)
        if not (places := [place for place, one in enumerate(kept) if one.step == step]):
            steps = ", ".join(str(one.step) for one in kept) or "none"
            raise InputError(
                f"No checkpoint of step {step} is kept. These steps are: {steps}. keep_every_steps keeps more."
            )
        return Reopened(step, [one.path for one in kept[places[-1] + 1 :]], stage)

    run.journal.read()
    entry = run.journal.append(make_entry)
    assert entry is not None
    return entry


def reopen(run: Run, attempts: int) -> None:
    """For `on_finished="resume"`. It does nothing if another try has already done so."""
    run.journal.append(
        lambda now: Reopened() if now.result is not None and not now.closed and len(now.attempts) == attempts else None
    )
