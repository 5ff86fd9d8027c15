"""What must hold after Airflow has stopped a task that the fixture `held` started."""

from tests.support.waiting import wait_for


def assert_stops(run, within=60):
    journal = run.stored().journal
    assert wait_for(lambda: journal.read().attempt.outcome, within, every=1).cause == "stopped"
    assert [checkpoint.step for checkpoint in journal.state.kept()] == [1]
    run.finish("failed")
