"""Makes a run resume from an earlier checkpoint, takes that back, or makes a run go on after it has finished."""

from collections.abc import Callable

from ..run.errors import InputError
from ..run.journal.entries import NO_TRIAL, Checkpoint, Reopened
from ..run.journal.folder import Run
from ..run.journal.state import State, chosen_stage


def rewind(run: Run, step: int, stage: int | None = None, path: str | None = None) -> Reopened:
    """Abandon the checkpoints after a step. No file is deleted. `stage` is by default a Ray program's current one.

    If the step has several checkpoints, it goes back to the one at `path`, or else to the last sound one.
    """

    def make_entry(state: State) -> Reopened:
        kept = state.kept(NO_TRIAL)
        of_step = [checkpoint for checkpoint in kept if checkpoint.step == step and path in (None, checkpoint.path)]
        if not of_step:
            steps = ", ".join(str(checkpoint.step) for checkpoint in kept) or "none"
            raise InputError(
                f"No checkpoint of step {step} is kept. These steps are: {steps}. keep_every_steps keeps more."
            )
        candidates = list(filter(state.work.is_sound, of_step)) or of_step
        later = kept[kept.index(candidates[-1]) + 1 :]
        return Reopened(step, [checkpoint.path for checkpoint in later], stage)

    return _append_to_ended_training(run, stage, make_entry)


def undo_rewind(run: Run, stage: int | None = None) -> Reopened:
    """Bring back the checkpoints that the last rewind abandoned, and abandon those that were committed since."""

    def make_entry(state: State) -> Reopened:
        last_rewind = state.last_rewind
        if last_rewind is None:
            raise InputError(f"{run.uri} has no rewind to undo.")
        restored = restorable(state)
        if not restored:
            raise InputError("The rewind cannot be undone, as the checkpoints that it abandoned have been pruned.")
        paths = [checkpoint.path for checkpoint in state.kept(NO_TRIAL)]
        since = [path for path in paths if int(path.split("/")[1]) > last_rewind["after_attempt"]]
        return Reopened(restored[-1].step, since, stage, [checkpoint.path for checkpoint in restored])

    return _append_to_ended_training(run, stage, make_entry)


def restorable(state: State) -> list[Checkpoint]:
    """The checkpoints that undoing the last rewind would bring back, oldest first. Empty once the newest is pruned."""
    if state.last_rewind is None:
        return []
    stored = {checkpoint.path: checkpoint for checkpoint in state.abandoned}
    paths = state.last_rewind["abandoned"]
    if paths[-1] not in stored:
        return []
    return [stored[path] for path in paths if path in stored]


def reopen(run: Run, attempts: int) -> None:
    """Withdraw the result, as `on_finished="resume"` asks. It does nothing if another try has already done so."""

    def make_entry(state: State) -> Reopened | None:
        if state.result is None or state.closed or len(state.attempts) != attempts:
            return None
        return Reopened()

    run.journal.append(make_entry)


def _append_to_ended_training(run: Run, stage: int | None, make_entry: Callable[[State], Reopened]) -> Reopened:
    def if_allowed(state: State) -> Reopened:
        if state.closed:
            raise InputError(f"{run.uri} has been replaced or deleted. Only a run's newest generation can be rewound.")
        state = chosen_stage(state, stage)
        if state.claimed_spec.sweep:
            raise InputError(
                "A sweep cannot be rewound. Give a trial's checkpoint to a new run as resume_from_checkpoint."
            )
        if state.is_live(len(state.attempts)):
            raise InputError(f"{run.uri} is still training. Mark its task as failed, or run `xtrain stop`, first.")
        return make_entry(state)

    run.journal.read()
    entry = run.journal.append(if_allowed)
    assert entry is not None
    return entry
