"""Kills, pauses and breaks everything, in a seeded order, under a function, a sweep, a script and a Ray program.

CHAOS_SEED and CHAOS_FAULTS choose the schedule. It begins with a hung rank, a slow rank and a bad node.
"""

import itertools
import json
import os
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.checker import violations
from tests.support.deployment import Deployment
from tests.support.nodes import Nodes, kill_all
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.trainings import Trace, is_idle
from tests.support.waiting import wait_for

SEED = int(os.environ.get("CHAOS_SEED", "1"))
FAULTS = int(os.environ.get("CHAOS_FAULTS", "52"))
VICTIMS = ("worker", "controller", "driver", "node", "head", "s3", "airflow_worker", "triggerer")
OTHER_FAULTS = [("break", "collective"), ("break", "credentials"), ("break", "secrets"), ("hang", "dashboard")]
SILENT_FAULTS = [("hang", "rank"), ("slow", "rank"), ("break", "node")]
STEPS = {"chaos_training": 100, "chaos_sweep": 25, "chaos_script": 150, "chaos_program": 150}
OUTAGE_TIMEOUT = 25
"""`[xtrain] outage_timeout`. Some pauses are longer, which makes paused jobs stale."""


class Chaos:
    def __init__(self, airflow, ray, s3, proxy, folder):
        self.proxy = proxy
        self.airflow, self.ray, self.s3, self.folder = airflow, ray, s3, folder
        self.random = random.Random(SEED)
        self.runs = []
        self.paused = []
        self.names = {}
        """Each node's id, by the name that its processes see."""
        self.harmed_nodes = set()
        """The nodes on which the storm has killed, paused, hung or broken a process."""
        for _ in range(3):
            self.grow()

    def grow(self):
        name = f"node-{len(self.names)}"
        self.names[name] = self.ray.grow(cpus=4, NODE_NAME=name)

    def note_harm(self, processes):
        for node, service in self.ray.workers.items():
            if set(service.family()) & set(processes):
                self.harmed_nodes.add(node)

    def keep_busy(self):
        for dag_id, steps in STEPS.items():
            if all(run.ended() for run in self.runs if run.dag_id == dag_id):
                trace = Trace(self.folder / f"trace-{len(self.runs)}")
                self.runs.append(
                    self.airflow.run(dag_id, config={"trace": str(trace.folder), "steps": steps, "pause": 0.3})
                )
                self.runs[-1].trace = trace

    def find(self, victim):
        """The processes of one such victim, if there is one right now."""
        self.wake()
        self.keep_busy()
        if victim in ("s3", "triggerer", "head", "node"):
            node = self.random.choice(list(self.ray.workers.values()))
            services = {
                "s3": self.s3.service,
                "triggerer": self.airflow.services["triggerer"],
                "head": self.ray.nodes[0],
            }
            return services.get(victim, node).family()
        if victim == "airflow_worker":
            found = [run.process() for run in self.runs[-4:]]
        else:
            marks = {
                "worker": ("ray::RayTrainWorker", "ray::trial", ".forkserver.server "),
                "controller": (".runtime.controller ", "ray::TrainController"),
                "driver": (".runtime.driver ",),
            }
            found = [
                process for process in self.on_cluster() if any(mark in command_of(process) for mark in marks[victim])
            ]
        found = list(filter(None, found))
        return found and [self.random.choice(found)]

    def on_cluster(self):
        return [process for node in self.ray.nodes for process in node.family()]

    def break_collective(self):
        def training():
            self.keep_busy()
            return next((run for run in self.runs if run.dag_id == "chaos_training" and not run.ended()), None)

        (wait_for(training, every=0.5).trace.folder / "collective-error").touch()

    def stepping_run(self):
        """A script's or a Ray program's run whose workers have just taken a step, and have many left."""
        dag_id = self.random.choice(["chaos_script", "chaos_program"])

        def stepping():
            self.wake()
            self.keep_busy()
            run = [run for run in self.runs if run.dag_id == dag_id][-1]
            steps = run.trace.events("step")
            return steps and time.time() - steps[-1]["time"] < 2 and steps[-1]["step"] < 100 and run

        return wait_for(stepping, 900, every=0.5)

    def await_journal(self, run, find):
        return wait_for(lambda: self.wake() or find(run.stored().journal.read()), 600, every=1)

    def hang_rank(self):
        run, rank, since = self.stepping_run(), self.random.randrange(2), time.time()
        (run.trace.folder / f"hang-{rank}").touch()

        def failures(state):
            restarts = [restart for attempt in state.attempts for restart in attempt.restarts if restart.time > since]
            return restarts + [attempt.outcome for attempt in state.attempts if (attempt.ended or 0) > since]

        failure = self.await_journal(run, failures)[0]
        hang = run.trace.events("hang")[-1]
        self.harmed_nodes.add(self.names[hang["node"]])
        assert (failure.cause, failure.rank, failure.node["id"]) == ("stall", rank, self.names[hang["node"]])

    def slow_rank(self):
        run, since = self.stepping_run(), time.time()
        slow = run.trace.folder / "slow"
        slow.touch()
        found = self.await_journal(
            run, lambda state: [straggler for straggler in state.stragglers if straggler["time"] > since]
        )
        slow.unlink()
        assert [straggler["rank"] for straggler in found] == [1]

    def break_node(self):
        """The run must go on while the node is still there, and failing."""
        run = self.stepping_run()
        name = run.trace.events("start")[-1]["node"]
        node = self.names[name]
        self.harmed_nodes.add(node)
        (run.trace.folder / f"bad-{name}").touch()
        self.await_journal(run, lambda state: any(entry["node"]["id"] == node for entry in state.left_out_nodes))
        furthest = max(event["step"] for event in run.trace.events("step"))
        wait_for(lambda: self.wake() or run.trace.events("step")[-1]["step"] > furthest + 1, 600, every=1)
        (run.trace.folder / f"bad-{name}").unlink()

    def break_credentials(self):
        self.proxy.fail("expired")
        self.rest(self.random.choice([3, 12]))
        self.proxy.heal()

    def break_secrets(self):
        """Connections are read when a try or a trigger starts, so one of those is made to start again."""
        victim = self.random.choice(["airflow_worker", "triggerer"])
        wait_for(lambda: self.find(victim), 300, every=0.5)
        down = self.folder / "secrets/down"
        down.touch()
        with suppress(AssertionError):  # the task may have ended meanwhile
            self.inject("kill", victim, timeout=2)
        self.rest(15)
        down.unlink()

    def hang_dashboard(self):
        processes = [
            process for process in self.ray.nodes[0].family() if "dashboard/dashboard.py" in command_of(process)
        ]
        assert processes
        signal_all(processes, psutil.Process.suspend)
        self.rest(self.random.choice([8, 35]))
        signal_all(processes, psutil.Process.resume)

    def inject(self, action, victim, timeout=300):
        if (action, victim) in OTHER_FAULTS + SILENT_FAULTS:
            return getattr(self, f"{action}_{victim}")()
        processes = wait_for(lambda: self.find(victim), timeout, every=0.5)
        self.note_harm(processes)
        if action == "pause":
            length = self.random.choice([3, 8, OUTAGE_TIMEOUT + 10] if victim in ("driver", "worker") else [3, 8])
            signal_all(processes, psutil.Process.suspend)
            self.paused.append((time.monotonic() + length, processes))
            if victim in ("s3", "head", "node"):  # which the schedule itself needs
                self.rest(length + 0.5)
        elif victim == "head":
            self.ray.restart_head()
            for _ in range(3):
                self.grow()
        elif victim == "node":
            self.ray.kill(
                next(
                    node
                    for node, service in self.ray.workers.items()
                    if service.process.pid in {process.pid for process in processes}
                )
            )
            self.grow()
        elif victim == "s3":
            kill_all(self.s3.service)
            self.s3.start()
        elif victim == "triggerer":
            self.airflow.restart("triggerer")
        else:
            signal_all(processes, psutil.Process.kill)
        return None

    def wake(self):
        for entry in [entry for entry in self.paused if entry[0] < time.monotonic()]:
            signal_all(entry[1], psutil.Process.resume)
            self.paused.remove(entry)

    def rest(self, seconds):
        over = time.monotonic() + seconds
        while time.monotonic() < over:
            time.sleep(0.2)
            self.wake()

    def steps_taken(self):
        return sum(len(run.trace.events("step")) for run in self.runs)

    def await_progress(self):
        """Most faults should meet a training at work, and not one that is still recovering from the last."""
        before = self.steps_taken()
        wait_for(lambda: self.wake() or self.keep_busy() or self.steps_taken() > before, 400, every=0.5)


def move_connections_to_a_back_end(env, folder):
    folder.mkdir()
    for name in ("xtrain_default", "s3"):
        (folder / name).write_text(env.pop(f"AIRFLOW_CONN_{name.upper()}"))
    env["PYTHONPATH"] = str(Path(__file__).with_name("plugins"))
    env["AIRFLOW__SECRETS__BACKEND"] = "flaky_secrets.FlakySecrets"
    env["AIRFLOW__SECRETS__BACKEND_KWARGS"] = json.dumps({"folder": str(folder)})


def command_of(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def leftovers():
    """All processes but Ray's detached autoscaling coordinator, which jobs share, with its launcher and monitor."""
    shared = [process for process in psutil.process_iter() if "_AutoscalingCoordinatorActor" in command_of(process)]
    monitors = {actor.ppid() for actor in shared}
    launchers = [process for process in psutil.process_iter() if "forkserver.launcher" in command_of(process)]
    spared = launchers if len(launchers) <= len(shared) else []
    return [process for process in psutil.process_iter() if process.pid not in monitors and process not in spared]


def signal_all(processes, send):
    for process in processes:
        with suppress(psutil.Error):
            send(process)


@pytest.mark.timeout(3 * 3600)
def test_the_promise_holds_under_a_seeded_storm_of_faults(tmp_path, s3, cluster_python):
    with (
        Postgres(tmp_path / "postgres") as postgres,
        Nodes(tmp_path / "ray", cluster_python) as ray,
        Proxy(s3.endpoint) as proxy,
    ):
        env = {
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.url,
            "AIRFLOW__XTRAIN__OUTAGE_TIMEOUT": str(OUTAGE_TIMEOUT),
        }
        deployment = Deployment(tmp_path / "airflow", ray, s3, env, proxy.endpoint)
        move_connections_to_a_back_end(deployment.env, tmp_path / "secrets")
        with deployment as airflow:
            chaos = Chaos(airflow, ray, s3, proxy, tmp_path)
            kinds = list(itertools.product(("kill", "pause"), VICTIMS)) + OTHER_FAULTS
            order = random.Random(SEED)
            rounds = [kind for _ in range(FAULTS // len(kinds) + 1) for kind in order.sample(kinds, len(kinds))]
            schedule = [*order.sample(SILENT_FAULTS, len(SILENT_FAULTS)), *rounds][:FAULTS]
            for number, (action, victim) in enumerate(schedule, 1):
                if order.random() < 0.7:
                    chaos.await_progress()
                chaos.rest(order.uniform(0, 3))
                print(f"{time.strftime('%X')} fault {number}: {action} {victim}", flush=True)
                chaos.inject(action, victim)
            wait_for(
                lambda: chaos.wake() or (not chaos.paused and all(run.ended() for run in chaos.runs)), 900, every=1
            )

            found = [
                f"{run.dag_id} {run.run_id}: {violation}"
                for run in chaos.runs
                for violation in violations(run.stored(), run.trace, run.ended() == "success", STEPS[run.dag_id])
            ]
            attempts = [attempt for run in chaos.runs for attempt in run.stored().journal.state.attempts]
            print(f"{len(schedule)} faults of {len(set(schedule))} kinds, over {len(chaos.runs)} runs.")
            outcomes = Counter(attempt.outcome.cause for attempt in attempts if attempt.outcome)
            restarts = Counter(restart.cause for attempt in attempts for restart in attempt.restarts)
            print(f"Attempts: {dict(outcomes)}. Restarts: {dict(restarts)}.")
            assert found == []
            assert ("break", "collective") not in schedule or "collective" in restarts
            left_out = {
                entry["node"]["id"] for run in chaos.runs for entry in run.stored().journal.state.left_out_nodes
            }
            assert left_out <= chaos.harmed_nodes, "a healthy node was left out"
            assert not {"user_error", "bad_input"} & {*outcomes, *restarts}, "a fault was blamed on the user"

            wait_for(lambda: is_idle(ray), 120)
            ours = ("airflow_provider_xtrain.runtime", "ray::RayTrainWorker", "ray::trial", "ray::Coordinator")
            wait_for(
                lambda: not [process for process in leftovers() if any(mark in command_of(process) for mark in ours)],
                120,
            )
