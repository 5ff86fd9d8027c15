"""The provider beside a hand-written script, on one cluster. Each part yields (measure, {side: figure})."""

import os
import signal
import time
from collections import defaultdict
from statistics import median

from benchmarks.rig import SIDES
from tests.support.waiting import wait_for


def start_and_restart(rig, repeats=3):
    starts, restarts = defaultdict(list), defaultdict(list)
    for side in (SIDES[1], *SIDES * repeats):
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
        yield measure, {side: median(sum(map(one.get, parts)) for one in traces[side].events(kind)) for side in SIDES}


def goodput(rig, sides=SIDES, minutes=10):
    """From the submit. A step counts once, and only if it was not lost to a kill."""
    steps = {}
    for side in sides:
        with rig.job(*(("ours", "goodput_with_loop") if side == "Loop" else (side, "goodput"))) as job:
            for minute in range(2, minutes, 2):
                time.sleep(job.at + 60 * minute - time.time())
                os.kill(job.trace.events("step", rank=1)[-1]["pid"], signal.SIGKILL)
            time.sleep(job.at + 60 * minutes - time.time())
            steps[side] = job.trace.events("step", rank=0)[-1]["step"]
        print(f"  {side}: {steps[side]} steps", flush=True)
    yield f"Useful steps in {minutes} minutes", steps


def sweeps(rig):
    for trials in (20, 200):
        whole, each = {}, {}
        for side in SIDES[:2]:
            with rig.job(side, "short_trial", trials) as job:
                rig.finish(job)
                whole[side] = time.time() - job.at
            ends = [event["time"] for event in job.trace.events("trial")]
            assert len(ends) == trials
            each[side] = (ends[-1] - ends[1]) / (trials - 2)  # two run at once, so the first two end together
        yield f"{trials} short trials, s", whole
        yield f"Each further trial of {trials}, s", each
