"""Which rank hangs, which one straggles, and whether a rank that makes no progress is still working."""

import random
import socket
import subprocess
import sys
import threading
import time

import pytest

from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.stragglers import StragglerSearch
from airflow_provider_xtrain.runtime.worker import rank_monitor
from airflow_provider_xtrain.runtime.worker.hang_report import describe_stacks, hung_rank
from airflow_provider_xtrain.runtime.worker.stacks import RankStack
from tests.support.runs import Job, new_run
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("stacks", "waiting", "returned", "hung"),
    [
        (["reduce", "load", "reduce"], {0, 2}, set(), 1),
        (["load", "load", "reduce"], {2}, set(), 0),
        (["reduce", "", "reduce"], {0, 1, 2}, set(), 1),
        (["backward", "backward", "load"], set(), set(), 2),
        (["done", "load"], set(), {0}, 1),
        (["reduce", "reduce"], {0, 1}, set(), None),
        (["load", "load"], set(), set(), None),
    ],
)
def test_the_hung_rank_is_the_one_that_the_others_wait_for(stacks, waiting, returned, hung):
    assert hung_rank(list(map(RankStack, stacks)), waiting, returned) == hung


def test_a_thousand_ranks_make_a_few_lines():
    stacks = [RankStack("load" if rank == 617 else "reduce") for rank in range(1000)]
    lines = describe_stacks(stacks, 617).splitlines()
    assert [line.partition(", most")[0] for line in lines] == [
        "--- Rank 617",
        "load",
        "--- Ranks 0-616, 618-999",
        "reduce",
    ]

    scattered = [RankStack(f"line {rank % 50}") for rank in range(1000)]
    assert len(describe_stacks(scattered, None)) < 1000


def stragglers(shares_of, ranks=8):
    search, found = StragglerSearch(ranks, period=20, now=0), []
    for now in range(2, 600, 2):
        found += [search.add(rank, shares_of(rank, now), now) for rank in range(ranks)]
    return list(filter(None, found))


def sampled(share):
    return [float(random.random() < share) for _ in range(20)]


def test_a_rank_that_the_others_wait_for_is_named_once_with_its_cost():
    (straggler,) = stragglers(lambda rank, _: sampled(0.1 if rank == 5 else 0.5))
    assert straggler.rank == 5
    assert straggler.share == pytest.approx(0.4, abs=0.1)


def test_chance_a_short_slowdown_and_one_long_step_make_no_straggler():
    assert stragglers(lambda *_: sampled(0.5), ranks=200) == []
    assert stragglers(lambda rank, now: sampled(0.1 if rank == 5 and now < 60 else 0.5)) == []
    assert stragglers(lambda rank, _: [*sampled(0.1), float(rank != 0)]) == []


def evaluate(stop):
    while not stop.is_set():
        sum(range(10_000))


def work_in_a_child_process(stop):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        stop.wait()
        child.kill()


def download(stop):
    received = []
    sender, receiver = socket.socketpair()
    with sender, receiver:
        while not stop.wait(0.05):
            sender.sendall(b"x" * 100_000)
            received.append(receiver.recv(200_000))


@pytest.mark.parametrize("work", [evaluate, work_in_a_child_process, download])
def test_a_rank_that_makes_no_progress_is_seen_at_work(tmp_path, monkeypatch, work):
    monkeypatch.setattr(rank_monitor, "work_period", lambda: 0.5)
    job, stop = Job(new_run(tmp_path), Spec("a:b", stall_timeout=2)), threading.Event()

    def train(session):
        with rank_monitor.monitoring(job.context, session.rank_info):
            work(stop)

    def is_seen_at_work():
        silence = job.call(Progress.poll, []).silences.get("")
        return silence and silence.without_work < silence.without_progress

    threading.Thread(target=job.train, args=(train,), daemon=True).start()
    try:
        assert wait_for(is_seen_at_work, 20)
    finally:
        stop.set()


def test_the_limit_is_learned_from_gaps_and_kept_over_attempts(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_HANG_FLOOR", "1")
    job = Job(new_run(tmp_path))

    def train(session):
        assert job.call(Progress.poll, []).learned_limit == 1
        time.sleep(0.4)
        session.report({"step": 1})
        job.call(Progress.poll, [])

    assert job.train(train) == [None]
    assert Job(job.run).call(Progress.poll, []).learned_limit >= 2
