"""The provider beside a hand-written script, on one cluster. Each part yields (measure, {side: figure})."""

import os
import signal
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median

from benchmarks.rig import SIDES
from tests.support.waiting import wait_for


def start_and_restart(rig, repeats=3):
    starts, restarts = defaultdict(list), defaultdict(list)
    for side in (SIDES[2], *SIDES * repeats):
        with rig.job(side, "restart") as job:
            first = wait_for(lambda: job.trace.events("step", rank=1))[0]
            time.sleep(4)
            (job.trace.folder / "killed").touch()
            killed = time.time()
            os.kill(first["pid"], signal.SIGKILL)
            second = wait_for(lambda: job.trace.events("step", rank=1)[1:])[0]
        starts[side].append(first["time"] - job.at)
        restarts[side].append(second["time"] - killed)
    for measure, figures in (("Submit to first step, s", starts), ("Worker killed to next step, s", restarts)):
        yield (
            measure,
            {side: median(figures[side][-repeats:]) for side in SIDES},
        )  # the very first job warms the cluster


def stalls(rig):
    traces = {}
    for side in SIDES:
        with rig.job(side, "stalls") as job:
            rig.finish(job)
        traces[side] = job.trace
    for measure, kind, parts in (
        ("report() without a checkpoint, s", "report", ["seconds"]),
        ("report() of a 256 MiB checkpoint, s", "checkpoint", ["seconds"]),
        ("The same with its torch.save, s", "checkpoint", ["seconds", "saving"]),
    ):
        medians = {side: median(sum(map(event.get, parts)) for event in traces[side].events(kind)) for side in SIDES}
        yield measure, medians


def goodput(rig, minutes=10):
    """From the submit. A step counts once, and only if it was not lost to a kill."""
    shares = {}
    for side, function in (("ours", "goodput_with_loop"), ("Ray tuned", "goodput")):
        with rig.job(side, function) as job:
            for minute in range(1, minutes):
                time.sleep(job.at + 60 * minute - time.time())
                os.kill(job.trace.events("step", rank=1)[-1]["pid"], signal.SIGKILL)
            time.sleep(job.at + 60 * minutes - time.time())
            events = job.trace.events("step", rank=0)
        useful = {event["step"]: event["seconds"] for event in events if event["step"] <= events[-1]["step"]}
        shares[side] = sum(useful.values()) / (60 * minutes)
        print(f"  {side}: {_account(events, job.at, len(useful))}", flush=True)
    yield f"Useful share of {minutes} minutes", shares


def _account(events, submitted, useful):
    """Where the rest of the time went."""
    gaps = defaultdict(list)
    for before, after in pairwise(events):
        gaps[before["pid"] == after["pid"]].append(after["time"] - after["seconds"] - before["time"])
    step = median(event["seconds"] for event in events)
    return (
        f"{useful} useful steps of {step:.3f} s; start {events[0]['time'] - submitted:.0f} s, "
        f"{len(gaps[False])} restarts {sum(gaps[False]):.0f} s, lost steps {(len(events) - useful) * step:.0f} s, "
        f"between steps {sum(gaps[True]):.0f} s"
    )


def sweeps(rig, trials=200):
    whole, each = {}, {}
    for side in SIDES[:3]:  # the tuned script's settings are Ray Train's, and do nothing for Tune
        with rig.job(side, "short_trial", trials) as job:
            rig.finish(job)
            whole[side] = time.time() - job.at
        ends = [event["time"] for event in job.trace.events("trial")]
        assert len(ends) == trials
        each[side] = (ends[-1] - ends[1]) / (trials - 2)  # two run at once, so the first two end together
    yield f"{trials} short trials, s", whole
    yield "Each further trial, s", each
