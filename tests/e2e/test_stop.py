"""A stop through Airflow, of a deferred and of a blocking task. tests/faults has the other ways to stop."""

from tests.support.stops import assert_stops
from tests.support.trainings import is_idle
from tests.support.waiting import wait_for


def test_marking_a_task_failed_stops_its_job(held, ray):
    runs = held("light", "blocking")
    for run in runs:
        run.mark("failed")
    for run in runs:
        assert_stops(run)
    wait_for(lambda: "Attempt 1 ended (stopped" in runs[0].log(), 30)
    assert "released its lease" in runs[1].log()
    wait_for(lambda: is_idle(ray))
