"""Reads a run's journal and its training's own trace, and lists where the promise was broken."""

from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.run.errors import DamagedCheckpointError
from tests.support.runs import stored_entries


def violations(run, trace, green, steps):
    """`trace` has a `start` event for each start of a worker, with the `step` and `total` that it loaded."""
    entries = stored_entries(run)
    return [
        *stale_commits(entries),
        *lost_checkpoints(run, entries, trace),
        *(unfinished(run.journal.state, steps) if green else ["the task is not green"]),
    ]


def stale_commits(entries):
    """From the entries alone, so as not to trust the code that decides who is live."""
    live = None
    for entry in entries:
        if entry["kind"] == "claim":
            live = entry["attempt"]
        elif entry["kind"] in ("checkpoint", "trial", "result") and entry["attempt"] != live:
            yield f"attempt {entry['attempt']} wrote a {entry['kind']} entry while it was stale"
        if entry["kind"] in ("outcome", "result", "closed"):
            live = None


def lost_checkpoints(run, entries, trace):
    for checkpoint in run.journal.state.kept():
        try:
            CheckpointRef(run.uri_of(checkpoint.path), checkpoint.files).download(run.access, None)
        except DamagedCheckpointError as error:
            yield f"a kept checkpoint is not valid: {error}"
    damaged = set(run.journal.state.damaged)
    commits = [entry for entry in entries if entry["kind"] == "checkpoint" and entry["path"] not in damaged]
    for start in trace.events("start"):
        trial = start.get("trial", "")
        # A worker that was paused may note its start after others have gone on, so look at what came before it.
        earlier = [
            entry["step"]
            for entry in commits
            if entry["trial"] == trial and entry["time"] < start["born"] and entry["attempt"] <= start["attempt"]
        ]
        if start["step"] < max(earlier, default=0):
            yield f"a worker started from step {start['step']}, though step {max(earlier)} was committed"
        if start["total"] != (start["step"] if trial else total_of(start["step"])):
            yield f"a worker loaded a state that no training saved: {start}"
    for trial in {entry["trial"] for entry in commits} - {"tune-state"}:
        committed = [entry["step"] for entry in commits if entry["trial"] == trial]
        if committed != sorted(set(committed)):
            yield f"a committed step was trained and committed again: {committed}"


def unfinished(state, steps):
    if state.result is None:
        yield "the task is green with no result"
    elif not state.trials and state.result["metrics"].get("total") != total_of(steps):
        yield f"the result is not an undisturbed run's: {state.result['metrics']}"
    for trial in state.trials.values():
        if trial.status != "finished" or trial.metrics["path"] != [trial.params["x"]] * steps:
            yield f"the task is green with an unfinished trial: {trial}"
    for attempt in state.attempts:
        if attempt.outcome is None:
            yield f"attempt {attempt.number} has no recorded cause"


def total_of(steps):
    return steps * (steps + 1) // 2
