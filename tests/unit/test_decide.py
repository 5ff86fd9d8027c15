import copy
import random
from dataclasses import replace

import pytest

from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.decisions.decide import Try, decide
from airflow_provider_xtrain.run.decisions.result import failure_of, stopped_for_earlier_try
from airflow_provider_xtrain.run.errors import FencedError, InputError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Delivered
from airflow_provider_xtrain.run.journal.stage import Work
from airflow_provider_xtrain.run.journal.state import Attempt, State

SPEC = Spec("train:main", {"lr": 0.1, "epochs": 3, "model": {"depth": 2, "betas": [1.0, 0.5]}})
SAME = Try(SPEC, "same", number=2)
FAILED = Outcome("user_error", "ValueError: no", step=7)
RUNNING, ENDED = {}, {"outcome": FAILED}
FINISHED = {"outcome": Outcome("finished", "done"), "result": {}}
DELIVERED = {**FINISHED, "delivered": Delivered(try_number=1, clears=0)}


def attempt(number, outcome, fingerprint="same"):
    job = {"job_id": f"job-{number}", "cluster": "cluster", "fingerprint": fingerprint, "code": "code"}
    return Attempt(number=number, try_number=number, started=0.0, outcome=outcome, **job)


def stored(outcome=None, spec=SPEC, steps=(7,), **fields):
    checkpoints = {"": [Checkpoint(f"c{step}", {}, {}, step, step) for step in steps]}
    return State(
        spec=spec, attempts=[attempt(1, outcome)], own_work=Work(checkpoints, fields.pop("trials", {})), **fields
    )


def changed(on_change="fail", may_change=(), **config):
    return Try(replace(SPEC, config={**SPEC.config, **config}), "other", 2, 0, on_change, may_change)


@pytest.mark.parametrize(
    ("found", "job", "this", "action"),
    [
        (None, "gone", SAME, "start"),
        (DELIVERED, "gone", SAME, "return"),
        (DELIVERED, "gone", changed(lr=1), "return"),
        (DELIVERED, "gone", replace(SAME, clears=1), "new_generation"),
        (DELIVERED, "gone", replace(SAME, number=1), "new_generation"),
        (ENDED, "gone", changed(lr=1), "refuse"),
        (RUNNING, "live", changed(lr=1), "refuse"),
        (FINISHED, "gone", changed(lr=1), "refuse"),
        (ENDED, "gone", Try(replace(SPEC, entrypoint="a:b"), "other"), "refuse"),
        (ENDED, "gone", Try(replace(SPEC, resume_from_checkpoint="/c"), "other"), "refuse"),
        (ENDED, "gone", changed("resume", lr=1), "resume"),
        (ENDED, "gone", changed("restart", lr=1), "new_generation"),
        (ENDED, "gone", changed("restart"), "resume"),
        (ENDED, "gone", changed(may_change=["epochs"], epochs=9), "resume"),
        (ENDED, "gone", changed(may_change=["model"], model={"depth": 3}), "resume"),
        (ENDED, "gone", changed(may_change=["epoch"], epochs=9), "refuse"),
        (ENDED, "gone", changed(may_change=["epochs"], epochs=9, lr=1), "refuse"),
        (ENDED, "gone", changed(epochs=3.0, model={"betas": [1, 0.5], "depth": 2}), "resume"),
        (ENDED, "gone", changed(epochs="3"), "refuse"),
        (ENDED, "gone", changed(new=None), "refuse"),
        (FINISHED, "unreachable", replace(SAME, fingerprint="other", clears=1), "return"),
        (RUNNING, "unreachable", SAME, "wait"),
        (RUNNING, "live", SAME, "attach"),
        (RUNNING, "live", Try(replace(SPEC, num_workers=4), "other"), "replace"),
        (RUNNING, "gone", SAME, "resume"),
        (ENDED, "live", SAME, "resume"),
        (ENDED, "unreachable", SAME, "resume"),
    ],
)
def test_the_table(found, job, this, action):
    assert decide(State() if found is None else stored(**found), job, this).action == action


def test_a_refusal_names_the_keys_and_the_way_out():
    reason = decide(stored(FAILED), "gone", changed(lr=0.2)).reason
    assert "config.lr was 0.1, is 0.2" in reason
    assert "may_change=['lr']" in reason


def test_a_resume_says_from_where_and_why():
    assert decide(stored(FAILED), "gone", SAME).reason == (
        "Resuming from step 7: attempt 1 ended (user error after step 7: ValueError: no)."
    )


def test_a_misspelt_entrypoint_can_be_corrected_while_nothing_is_committed():
    misspelt = replace(SPEC, entrypoint="trian:main")
    assert decide(stored(Outcome("bad_input", "no module"), misspelt, steps=()), "gone", SAME).action == "resume"
    assert decide(stored(None, misspelt, steps=()), "live", SAME).action == "refuse"


def test_a_sweeps_search_cannot_change_even_by_permission():
    before, after = (replace(SPEC, sweep=Sweep({"lr": {"uniform": [0, top]}})) for top in (1, 2))
    this = Try(after, "other", on_change="resume", may_change=["search_space"])
    assert decide(stored(FAILED, before), "gone", this).action == "refuse"


@pytest.mark.parametrize("seed", range(5))
def test_no_decision_breaks_the_promise(seed):
    chance = random.Random(seed)
    for _ in range(300):
        state = stored(**chance.choice([RUNNING, ENDED, FINISHED, DELIVERED]), steps=chance.choice([(), (7,)]))
        job, lr = chance.choice(["live", "gone", "unreachable"]), chance.choice([0.1, 0.2])
        this = replace(
            changed(chance.choice(["fail", "resume", "restart"]), chance.choice([(), ["lr"]]), lr=lr),
            fingerprint=chance.choice(["same", "other"]) if lr == 0.1 else "other",
            number=chance.randint(1, 3),
            clears=chance.randint(0, 1),
        )
        before, action = copy.deepcopy(state), decide(state, job, this).action
        forbidden = lr != 0.1 and not this.may_change and this.on_change != "resume"
        assert state == before
        assert action != "start"
        if action == "return":
            assert state.result is not None
        if action in ("resume", "replace", "attach"):
            assert state.result is None
            assert not (forbidden and state.kept())
        if action == "resume":
            assert state.attempt.outcome or job == "gone"
        if action == "attach":
            assert (job, this.fingerprint, state.attempt.outcome) == ("live", "same", None)
        if action == "new_generation":
            assert state.delivered or (forbidden and this.on_change == "restart")


@pytest.mark.parametrize(
    ("outcomes", "fingerprint", "kind"),
    [
        ([FAILED] * 2, "same", XTrainError),
        ([FAILED] * 3, "same", InputError),
        ([FAILED] * 3, "fixed", XTrainError),
        ([FAILED, FAILED, replace(FAILED, step=8)], "same", XTrainError),
        ([FAILED, FAILED, replace(FAILED, message="KeyError")], "same", XTrainError),
        ([FAILED, Outcome("lost", "gone"), FAILED, FAILED], "same", XTrainError),
        ([Outcome("node_lost", "gone", step=7)] * 3, "same", XTrainError),
        ([Outcome("bad_input", "no module", permanent=True)], "same", InputError),
    ],
)
def test_retries_end_only_for_what_no_retry_can_fix(outcomes, fingerprint, kind):
    state = State(attempts=[attempt(number, outcome) for number, outcome in enumerate(outcomes, 1)])
    state.attempt.fingerprint = fingerprint
    assert type(failure_of(state, len(outcomes))) is kind


def test_a_failure_ends_with_the_exception_its_rank_and_what_to_do():
    story = str(failure_of(stored(replace(FAILED, rank=1, detail="Traceback: here")), 1))
    assert "Traceback: here" in story
    assert story.splitlines()[-2] == "Cause: user error on rank 1 after step 7: ValueError: no"
    assert "resumes from step 7" in story.splitlines()[-1]


def test_a_try_whose_run_was_taken_over_says_so():
    assert isinstance(failure_of(State(attempts=[attempt(1, FAILED), attempt(2, None)]), 1), FencedError)


@pytest.mark.parametrize(("watcher", "earlier"), [(2, True), (3, False), (None, False)])
def test_a_stop_meant_for_an_earlier_try_is_told_apart(watcher, earlier):
    assert stopped_for_earlier_try(stored(Outcome("stopped", "m", watcher=watcher)), 1, first_lease=3) is earlier


def test_other_datasets_follow_on_change():
    before, after = (replace(SPEC, datasets={"train": {"uri": uri}}) for uri in ("s3://a/june", "s3://a/july"))
    refusal = decide(stored(FAILED, before), "gone", Try(after, "other"))

    assert (refusal.action, "datasets.train.uri" in refusal.reason) == ("refuse", True)
    assert decide(stored(FAILED, before), "gone", Try(after, "other", may_change=["datasets"])).action == "resume"
