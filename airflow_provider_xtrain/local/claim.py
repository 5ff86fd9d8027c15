"""Decides what a try without a cluster does, and claims its attempt."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from ..launch.request import JobRequest
from ..lifecycle.reopening import reopen
from ..lifecycle.warm_start import WarmStart
from ..run.decide import Try, decide
from ..run.entries import IN_PROCESS, Claim, Closed
from ..run.errors import ChangeRefusedError, FencedError, InputError
from ..run.folder import Run
from ..run.heartbeat import is_fresh, read_heartbeat
from ..run.secrets import delete_secrets


def claim_attempt(run: Run, request: JobRequest, this: Try, log_line: Callable[[str], None]) -> Run:
    """Returns the generation that has the new attempt, or that already has a result."""
    if request.spec.sweep or request.spec.ray_script or request.spec.datasets:
        raise InputError(
            "A sweep, a ray_script, or a training with `datasets` needs Ray. `xtrain run` without --local starts one."
        )
    while (state := run.journal.read()).closed:
        run = run.successor()
    before = len(state.attempts)
    if before and state.is_live(before) and is_fresh(read_heartbeat(run.store, before)):
        raise InputError(f"{run.uri} is training on a cluster. Stop it with `xtrain stop`, or use another --name.")
    decision = decide(state, "gone", this)
    if decision.action == "refuse":
        raise ChangeRefusedError(decision.reason)
    log_line(decision.reason)
    if decision.action == "new_generation":
        run.journal.append(lambda now: None if now.closed else Closed())
        return claim_attempt(run, request, this, log_line)
    if decision.action == "reopen":
        reopen(run, before)
    if decision.action != "return":
        run.store.check_create_once()
        job_id = f"local-{uuid.uuid4().hex[:12]}"
        warm_start = WarmStart(run, this, log_line)
        spec = warm_start.spec_to_record(state)
        claim = Claim(job_id, IN_PROCESS, spec, request.code_digest, this.fingerprint, this.number, attempt=before + 1)
        claim = replace(claim, left_out=request.left_out)
        if not run.journal.append(lambda now: claim if len(now.attempts) == before and not now.closed else None):
            raise FencedError(f"Another try has just started {run.uri}.")
        warm_start.after_claim()
        if before:
            delete_secrets(run, before)
    return run
