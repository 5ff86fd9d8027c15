"""Protecting a checkpoint from retention, from `xtrain prune` and from the deletion of its run."""

from ..run.errors import InputError, XTrainError
from ..run.journal.entries import BY_USER, Pin, Unprotected
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.logs import ignoring
from ..run.store import Access
from .ref import INSIDE_A_RUN


def protect(uri: str, access: Access, by: str = BY_USER) -> None:
    """Protect a checkpoint for `by`: `BY_USER`, or the URI of a run that starts from it. Each undoes only its own."""
    run, path = _locate(uri, access)

    def make_entry(state: State) -> Pin | None:
        if state.deleted or not (path.endswith("/artifacts") or state.checkpoint_at(path) or path in state.held):
            raise InputError(f"{uri} cannot be protected, as its run no longer keeps it.")
        if by in state.protected.get(path, ()):
            return None
        return Pin(path, by)

    run.journal.append(make_entry)


def unprotect(uri: str, access: Access, by: str = BY_USER) -> bool:
    """Undo a protection. Returns False if the checkpoint was not protected, or is gone."""
    inside = INSIDE_A_RUN.fullmatch(uri)
    return inside is not None and _unprotect(Run(inside["run"], access), inside["path"], by)


def protectors(run: Run, release: bool) -> dict[str, list[str]]:
    """Who protects each path, except warm starts that no longer need it. With `release`, their protections go."""
    needed: dict[str, list[str]] = {}
    for path, holders in list(run.journal.read().protected.items()):
        for by in list(holders):
            if by == BY_USER or _needs_its_source(by, run.access):
                needed.setdefault(path, []).append(by)
            elif release:
                _unprotect(run, path, by)
    return needed


def _locate(uri: str, access: Access) -> tuple[Run, str]:
    inside = INSIDE_A_RUN.fullmatch(uri)
    if inside:
        run = Run(inside["run"], access)
        if run.exists():
            return run, inside["path"]
    raise InputError(f"{uri} cannot be protected, as it is not the checkpoint of a run.")


def _unprotect(run: Run, path: str, by: str) -> bool:
    entry = run.journal.append(lambda now: Unprotected(path, by) if by in now.protected.get(path, ()) else None)
    return entry is not None


def _needs_its_source(run_uri: str, access: Access) -> bool:
    """Whether a run may still load its `resume_from_checkpoint`. One that cannot be read may."""
    with ignoring(XTrainError):
        state = Run(run_uri, access).journal.read()
        if state.spec is None or state.closed or state.result is not None:
            return False
        return state.spec.loads_its_source_again or not state.kept()
    return True
