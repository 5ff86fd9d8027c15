"""`snapshot.json`: a stored copy of a run's state, which saves a reader from fetching every journal entry.

A snapshot that is missing, old or damaged changes no answer.
"""

import hashlib

from ..arguments.spec import Spec
from ..failures.outcome import Outcome
from ..logs import ignoring
from ..store import Store
from ..values import Json, build, encode
from .entries import Checkpoint, Delivered, Restart, Trial
from .stage import Stage, Work
from .state import Attempt, State

SNAPSHOT = "snapshot.json"
_FORMAT = 1


def save_snapshot(store: Store, state: State) -> None:
    fields = _to_json(state)
    store.write(SNAPSHOT, encode({"format": _FORMAT, "sha256": _sha256(fields), "state": fields}))


def load_snapshot(store: Store) -> State | None:
    with ignoring(ValueError, KeyError, TypeError, AttributeError):
        snapshot = store.read_json(SNAPSHOT)
        state = _from_json(snapshot["state"])
        # The checksum is of the state as this release reads it. That rejects the snapshot of a release with other
        # fields, which may have ignored entries that this one knows.
        if snapshot["format"] == _FORMAT and snapshot["sha256"] == _sha256(_to_json(state)):
            return state
    return None


def _to_json(state: State) -> Json:
    return vars(state) | {
        "attempts": [vars(attempt) | {"restarts": attempt.restarts_as_json()} for attempt in state.attempts],
        "delivered": state.delivered and state.delivered.own_fields(),
    }


def _from_json(fields: Json) -> State:
    state = build(State, fields)
    state.spec = fields["spec"] and Spec.from_json(fields["spec"])
    state.attempts = list(map(_attempt, fields["attempts"]))
    state.own_work = _work(fields["own_work"])
    state.stages = [build(Stage, {**stage, "work": _work(stage["work"])}) for stage in fields["stages"]]
    state.abandoned = [build(Checkpoint, stored) for stored in fields["abandoned"]]
    state.delivered = fields["delivered"] and build(Delivered, fields["delivered"])
    return state


def _attempt(fields: Json) -> Attempt:
    restarts = [build(Restart, restart) for restart in fields["restarts"]]
    outcome = fields["outcome"] and build(Outcome, fields["outcome"])
    return build(Attempt, {**fields, "restarts": restarts, "outcome": outcome})


def _work(fields: Json) -> Work:
    work = Work(diverged=fields["diverged"], loss_marks=fields["loss_marks"], blown_up=fields["blown_up"])
    for trial, kept in fields["checkpoints"].items():
        work.checkpoints[trial] = [build(Checkpoint, checkpoint) for checkpoint in kept]
    work.trials = {name: build(Trial, trial) for name, trial in fields["trials"].items()}
    return work


def _sha256(fields: Json) -> str:
    return hashlib.sha256(encode(fields)).hexdigest()
