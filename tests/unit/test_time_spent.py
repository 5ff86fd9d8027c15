"""Where an attempt's time went."""

from types import SimpleNamespace

import pytest

from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.time_spent import TimeSpent, time_spent_of, total_of
from airflow_provider_xtrain.runtime.coordinator.time_account import TimeAccount


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def account(clock):
    return TimeAccount(lambda: clock.now)


def test_a_restart_turns_the_training_since_the_last_commit_into_redone(account, clock):
    clock.now = 30
    account.read(waits_for_resources=True)
    clock.now = 35
    account.workers_started("")
    clock.now = 55
    at_report = account.trained("")
    clock.now = 57
    account.was_not_training("", "saving", 2)
    clock.now = 60
    account.committed("", at_report)
    account.workers_ended("")
    assert account.read(False) == TimeSpent(waiting=30, training=23, saving=2, unsaved=3)

    clock.now = 62
    account.workers_started("")
    clock.now = 70
    account.was_not_training("", "loading", 1)
    assert account.read(False) == TimeSpent(waiting=30, loading=1, training=27, saving=2, redone=3, unsaved=7)


def test_trials_share_the_time_and_one_that_ended_has_nothing_unsaved(account, clock):
    account.workers_started("a")
    account.workers_started("b")
    clock.now = 10
    account.was_not_training("a", "saving", 4)
    account.trial_ended("a")
    clock.now = 12
    assert account.read(False) == TimeSpent(training=10, saving=2, unsaved=7)


@pytest.mark.parametrize(("cause", "share"), [(None, 0.8), ("finished", 0.8), ("crashed", 0.5), ("stopped", 0.5)])
def test_an_attempt_that_was_cut_short_loses_what_it_had_not_saved(cause, share):
    attempt = SimpleNamespace(outcome=cause and Outcome(cause, ""))
    spent = time_spent_of(attempt, {"time_spent": {"starting": 2, "training": 8, "unsaved": 3, "newer": 1}})

    assert (spent.total, spent.useful_share) == (10, share)
    assert time_spent_of(attempt, {"time": 1}) is None


def test_attempts_add_up_to_one_line():
    both = total_of([TimeSpent(starting=10, training=1000, saving=40), TimeSpent(training=500, redone=450)])
    assert both.describe() == "75% useful: starting 10.0 s, training 1,500.0 s, stalled by saves 40.0 s, redone 450.0 s"
