"""A run as plain data. `--json` prints it, so keys are only ever added."""

from dataclasses import asdict

from ..checkpoint.retention import best_checkpoint
from ..lifecycle.summary import in_brief, stages_of
from ..run.decisions.result import result_of
from ..run.history.time_spent import TimeSpent, time_spent_of, total_of
from ..run.journal.entries import NO_TRIAL
from ..run.journal.folder import Run
from ..run.journal.state import Attempt
from ..run.leases.heartbeat import read_heartbeat
from ..run.values import Json


def in_full(run: Run) -> Json:
    state = run.journal.read()
    best = best_checkpoint(state)
    spent = [time_spent_of(attempt, read_heartbeat(run.store, attempt.number)) for attempt in state.attempts]
    total = total_of(filter(None, spent))
    return {
        **in_brief(run),
        "time_spent": total.to_json() if any(spent) else None,
        "closed": state.closed,
        "spec": asdict(state.claimed_spec),
        "attempts": list(map(_attempt, state.attempts, spent)),
        "checkpoints": [
            {
                "uri": run.uri_of(checkpoint.path),
                "trial": checkpoint.trial or None,
                "step": checkpoint.step,
                "bytes": checkpoint.size,
                "metrics": checkpoint.metrics,
                "best": checkpoint is best,
                "pinned": checkpoint.path in state.pins,
                "protected": checkpoint.path in state.protected,
                "diverged": bool(checkpoint.not_finite),
            }
            for checkpoint in state.kept()
        ],
        "abandoned": [{"uri": run.uri_of(checkpoint.path), "step": checkpoint.step} for checkpoint in state.abandoned],
        "diverged": state.diverged.get(NO_TRIAL),
        "resumes": state.resumes,
        "stages": stages_of(run),
        "trials": list(map(asdict, state.trials.values())),
        "result": None if state.result is None else result_of(run),
    }


def _attempt(attempt: Attempt, spent: TimeSpent | None) -> Json:
    outcome = asdict(attempt.outcome) if attempt.outcome else {}
    own = ("number", "try_number", "job_id", "cluster", "started", "ended")
    return {
        **{name: getattr(attempt, name) for name in own},
        "time_spent": spent and spent.to_json(),
        "restarts": attempt.restarts_as_json(),
        **{name: outcome.get(name) for name in ("cause", "message", "detail", "rank", "step")},
    }
