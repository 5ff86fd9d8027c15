"""The checker of `make chaos` must itself be able to fail."""

import json
from pathlib import Path

import pytest

from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.state import State
from tests.support.checker import total_of, violations
from tests.support.runs import Job, new_run, report
from tests.support.trainings import Trace
from tests.training.tracing import note


@pytest.fixture
def check(tmp_path):
    """A stale job wakes, and the newest checkpoint is altered. Returns what the checker makes of it."""
    run, trace = new_run(tmp_path / "run"), Trace(tmp_path / "trace")

    def until(last):
        def train(session):
            folder = session.start_folder()
            state = json.loads(Path(folder, "state").read_text()) if folder else {"step": 0, "total": 0}
            note({"trace": trace.folder}, "start", **state)
            for step in range(state["step"] + 1, last + 1):
                state = {"step": step, "total": state["total"] + step}
                report(session, state, state=json.dumps(state))
            return state

        return train

    def story():
        stale = Job(run)
        stale.train(until(2))
        live = Job(run)
        stale.train(until(3))
        newest = run.journal.read().kept()[-1]
        altered = {"step": newest.step, "total": total_of(newest.step) + 1}
        run.store.write(f"{newest.path}/state", json.dumps(altered).encode())
        (state,) = live.train(until(6))
        run.journal.append_as(2, lambda _: Finished({"metrics": state}))
        return "\n".join(violations(run, trace, green=True, steps=6))

    return story


def test_it_passes_the_real_code(check):
    assert check() == ""


def test_it_fails_when_fencing_is_off(check, monkeypatch):
    monkeypatch.setattr(State, "is_live", lambda *_: True)

    assert "attempt 1 wrote a checkpoint entry while it was stale" in check()


def test_it_fails_when_verification_is_off(check, monkeypatch):
    def trusting(store, key, expected, target, on_bytes):
        target.write_bytes(store.read(key))

    monkeypatch.setattr("airflow_provider_xtrain.checkpoint.local_copy.download_file", trusting)

    assert "loaded a state that no training saved" in check()
