"""A run as plain data. `--json` prints it, so keys are only ever added."""

from dataclasses import asdict

from ..checkpoint.retention import best_checkpoint
from ..run.folder import Run
from ..run.heartbeat import read_heartbeat
from ..run.result import result_of
from ..run.state import Attempt
from ..run.status import read_status
from ..run.time_spent import TimeSpent, time_spent_of, total_of
from ..run.values import Json


def in_brief(run: Run) -> Json:
    state = run.journal.read()
    kept = state.kept()
    shown = best_checkpoint(state) if state.claimed_spec.sweep else next(reversed(kept), None)
    return {
        "run_uri": run.uri,
        "kind": "sweep" if state.claimed_spec.sweep else "training",
        "status": read_status(run),
        "entrypoint": state.claimed_spec.program,
        "function": state.attempts[-1].label or state.claimed_spec.program,
        "started": state.attempts[0].started,
        "ended": state.attempts[-1].ended,
        "attempt_count": len(state.attempts),
        "step": shown and shown.step,
        "metrics": (state.result or {}).get("metrics") or (shown.metrics if shown else {}),
    }


def in_full(run: Run) -> Json:
    context, state = in_brief(run), run.journal.state
    best = best_checkpoint(state)
    spent = [time_spent_of(one, read_heartbeat(run.store, one.number)) for one in state.attempts]
    return {
        **context,
        "time_spent": total_of(filter(None, spent)).to_json() if any(spent) else None,
        "closed": state.closed,
        "spec": asdict(state.claimed_spec),
        "attempts": list(map(_attempt, state.attempts, spent)),
        "checkpoints": [
            {
                "uri": run.uri_of(one.path),
                "trial": one.trial or None,
                "step": one.step,
                "bytes": one.size,
                "metrics": one.metrics,
                "best": one is best,
                "pinned": one.path in state.pins,
            }
            for one in state.kept()
        ],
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
