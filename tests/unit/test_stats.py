"""A run's metrics, as a StatsD server on loopback gets them from Airflow's own client."""

import asyncio
import socket
import time
from contextlib import suppress

import pytest
from airflow.sdk import serde

from airflow_provider_xtrain.launch import measures
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Finished, Restart
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.stats import TaskStats
from airflow_provider_xtrain.triggers import XTrainTrigger
from tests.support.runs import claim, new_run
from tests.unit.test_operator import Instance, defer
from tests.unit.test_preemption import PREEMPTED, commit

TAGS = "dag_id=dag,task_id=train"


class StatsdServer:
    def __init__(self, listener, monkeypatch):
        self._listener = listener
        self._monkeypatch = monkeypatch

    def configure(self, **options):
        for name, value in options.items():
            self._monkeypatch.setenv(f"AIRFLOW__METRICS__{name.upper()}", str(value))
        serde._register()  # Airflow sets up its client here, as a triggerer first reads a trigger's arguments

    def received(self):
        """The datagrams since the last call. On loopback, one is there as soon as it is sent."""
        lines = []
        with suppress(BlockingIOError):
            while True:
                lines.append(self._listener.recv(4096).decode())
        return [line.removeprefix("airflow.xtrain.") for line in lines if line.startswith("airflow.xtrain.")]

    def counters(self):
        return [line for line in self.received() if line.endswith("|c")]

    def gauges(self):
        values = [line.removesuffix("|g").split(f",{TAGS}:") for line in self.received() if line.endswith("|g")]
        return {name: float(value) for name, value in values}


@pytest.fixture
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM) as listener, pytest.MonkeyPatch.context() as monkeypatch:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        host, port = listener.getsockname()
        server = StatsdServer(listener, monkeypatch)
        server.configure(statsd_on=True, statsd_host=host, statsd_port=port, statsd_influxdb_enabled=True)
        yield server
    serde._register()


def restart(run, attempt, cause):
    run.journal.append_as(attempt, lambda _: Restart("", cause, "it failed"))


def new_trigger(handover):
    trigger = XTrainTrigger(**handover)
    trigger.task_instance = Instance()
    return trigger


def test_no_restart_is_counted_twice_by_triggers_or_by_a_try_that_attaches(statsd, ray, operator, monkeypatch):
    monkeypatch.setattr("airflow_provider_xtrain.triggers._SHORTEST_DEFERRAL", 0)
    handover = defer(operator(), Instance()).trigger.serialize()[1]
    run = Run(handover["watch"]["run_uri"], Access())
    handover["watch"]["poll_interval"] = 0
    stalled, adopted = new_trigger(handover)._open(), new_trigger(handover)._open()
    for cause in ("gpu_fault", "stall"):
        restart(run, 1, cause)
        assert not stalled.poll()
        assert not adopted.poll()
        assert statsd.counters() == [f"restarts,{TAGS},cause={cause}:1|c"]

    attached = defer(operator(), Instance(try_number=2)).trigger.serialize()[1]
    restart(run, 1, "stall")
    record_outcome(run, 1, PREEMPTED)
    asyncio.run(anext(new_trigger(attached).run()))
    assert stalled.poll()
    assert statsd.counters() == [f"restarts,{TAGS},cause=stall:1|c", f"failed_attempts,{TAGS},cause=preempted:1|c"]


def test_a_worker_sends_the_totals_of_all_attempts(statsd, ray, operator):
    def play(job):
        run = Run(job["metadata"]["xtrain_run_uri"], Access())
        attempt = run.journal.read().attempt.number
        spent = {"starting": 100, "training": 900, "unsaved": 200, "gpu_seconds": 5400}
        write_heartbeat(run.store, attempt, 1000, 0, time_spent=spent)
        if attempt == 1:
            record_outcome(run, 1, PREEMPTED)
        else:
            run.journal.append_as(2, lambda _: Finished({"checkpoint": None}))

    ray.on_submit = play
    operator(deferrable=False).execute({"ti": Instance()})
    assert statsd.gauges() == {"seconds_since_commit": 0, "useful_share": 0.8, "gpu_hours": 3}


def test_the_seconds_since_the_last_commit_grow_until_the_next(statsd, tmp_path, monkeypatch):
    run = new_run(tmp_path)
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    sender = measures.RunMeasures(run, claim(run), TaskStats.of(Instance()), time.time)

    def sent_after(seconds):
        now[0] += seconds
        sender.send()
        return statsd.gauges()

    assert sent_after(100) == {"seconds_since_commit": 100}
    assert sent_after(1) == {}
    commit(run, 1)
    assert sent_after(40) == {"seconds_since_commit": 40}


def test_what_happened_while_nobody_watched_is_counted_by_the_next_attempts_watcher(statsd, tmp_path):
    run = new_run(tmp_path)
    restart(run, claim(run), "crashed")
    record_outcome(run, 1, Outcome("lost", "its head is gone"))
    measures.RunMeasures(run, claim(run), TaskStats.of(Instance()), time.monotonic).send()
    assert statsd.counters() == [f"restarts,{TAGS},cause=crashed:1|c", f"failed_attempts,{TAGS},cause=lost:1|c"]


def test_without_tags_the_ids_are_part_of_the_name(statsd):
    statsd.configure(statsd_influxdb_enabled=False)
    TaskStats("café", "group.train", 3).count("restarts", "stall")
    assert statsd.received() == ["restarts.caf_.group__train.3.stall:1|c"]


def test_nothing_is_measured_while_metrics_are_off():
    assert TaskStats.of(Instance()) is None
