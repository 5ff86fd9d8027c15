"""Made-up runs that took hours, written in a moment."""

import math
import random
import time
from dataclasses import replace

from airflow_provider_xtrain.checkpoint.retention import to_drop
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.history.rows import Row
from airflow_provider_xtrain.run.journal.entries import Checkpoint
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.values import encode, plain
from tests.support.runs import store_entry

TRACEBACK = """Traceback (most recent call last):
  File "language.py", line 84, in train
    raise FloatingPointError(f"The loss is {loss} at step {step}")
FloatingPointError: The loss is nan at step 4371
"""


class Story:
    """Writes a run by a clock of its own."""

    def __init__(self, folder, spec, began_ago=0, access=None):
        self.run, self.spec, self.now = Run.newest(folder, access or Access()), spec, time.time() - began_ago
        self.attempt, self._lines = 0, []

    def append(self, kind, **fields):
        self.flush()
        store_entry(self.run, kind=kind, attempt=self.attempt, time=self.now, **fields)

    def flush(self):
        if self._lines:
            if self.run.journal.state.stage:
                self._lines = [{**line, "stage": self.run.journal.state.stage_id} for line in self._lines]
            Chunks(self.run.store, self.attempt, "metrics").append(b"\n".join(map(encode, self._lines)) + b"\n")
            self._lines.clear()

    def claim(self, **more):
        self.attempt += 1
        about = {"job_id": "job", "cluster": "", "code": "", "fingerprint": "", "try_number": self.attempt}
        self.append("claim", spec=self.spec, **about, **more)
        write_heartbeat(self.run.store, self.attempt, 0, 0)

    def start_workers(self, after=0, trial=""):
        """Returns the step that they go on from."""
        self.now += after
        last = next(reversed(self.run.journal.state.kept(trial)), None)
        self._lines.append({"resumed": last and last.path, "trial": trial, "time": self.now, "attempt": self.attempt})
        return last.step if last else 0

    def report(self, step, metrics, seconds=1, trial="", save=False):
        self.now += seconds
        name = "-".join(
            filter(
                None,
                (
                    trial,
                    f"{step:06d}",
                    f"{random.Random(f'{step} {self.attempt} {self.run.journal.state.stage_id}').getrandbits(24):06x}",
                ),
            )
        )
        path = f"attempts/{self.attempt}/checkpoints/{name}" if save else None
        self._lines.append(vars(Row(step, plain(metrics), self.now, self.attempt, trial, step, 0, path)))
        if save:
            saved = Checkpoint(path, {"model.pt": {"size": 1_490_000_000}}, plain(metrics), step, step, 0, trial)
            saved = replace(saved, source=self.spec.resume_from_checkpoint or "")
            dropped = to_drop([*self.run.journal.state.kept(trial), saved], self.spec)
            self.append("checkpoint", **vars(saved), dropped=dropped)

    def enter_stage(self, number, name="TorchTrainer", settings=None, reset=False, **overrides):
        about = {"number": number, "name": name, "location": f"/runs/{number}", "code": "", "reset": reset}
        self.append("stage", **about, settings=settings or {}, overrides=overrides)

    def measure(self, step, trial="", **system):
        self._lines.append({"system": system, "trial": trial, "step": step, "time": self.now, "attempt": self.attempt})

    def end(self, outcome):
        self.append("outcome", **vars(outcome))


def _language_model(folder, began_ago):
    spec = Spec("language:train", {"max_steps": 12_000}, 8, use_gpu=True, metric="val_loss", keep_checkpoints=3)
    story, noise = Story(folder, spec, began_ago), random.Random(0)

    def train(until, after, blow_up_at=math.inf):
        for step in range(story.start_workers(after) + 10, until + 1, 10):
            trend = 2.1 + 5 / (1 + step / 450) ** 0.9
            loss = trend + noise.gauss(0, 0.05) + max(step - blow_up_at, 0) ** 2 / 20_000
            rate = 3e-4 * min(step / 600, (1 + math.cos(math.pi * step / 12_000)) / 2)
            metrics = {"step": step, "loss": loss if step < blow_up_at + 330 else math.nan}
            if step % 250 == 0 and step < blow_up_at:
                metrics["val_loss"] = trend + 0.12 + noise.gauss(0, 0.015)
            if step % 50 == 0:
                use = {f"gpu_use/node-1:{index}": min(noise.gauss(93 - 4 * index, 2), 100) for index in range(2)}
                memory = {f"gpu_memory/node-1:{index}": 61e9 + 2e9 * index for index in range(2)}
                story.measure(step, learning_rate=rate, steps_per_second=noise.gauss(1.1, 0.01), **use, **memory)
            story.report(step, metrics, seconds=9, save=step % 1000 == 0)
        story.flush()

    return story, train


def training(folder):
    """Still going, after a restart and a retry."""
    story, train = _language_model(folder, began_ago=9300)
    story.claim()
    train(2640, after=45)
    story.append("restart", trial="", cause="preempted", message="preempted on rank 5: its node was drained")
    train(5780, after=110)
    story.end(Outcome("lost", "the cluster's head restarted, and no longer knows the job", step=5780))
    story.now += 300
    story.claim()
    train(8150, after=50)
    return story


def failure(folder):
    story, train = _language_model(folder, began_ago=5000)
    story.claim()
    train(4370, after=45, blow_up_at=4010)
    story.end(Outcome("user_error", TRACEBACK.splitlines()[-1], TRACEBACK, rank=3, step=4370))
    return story


def sweep(folder):
    """Twelve of sixteen trials have begun: one errored, and two are running."""
    spec = Spec("images:train", {}, 1, use_gpu=True, metric="accuracy", metric_mode="max", keep_checkpoints=1)
    spec = Spec(**{**vars(spec), "sweep": Sweep({"lr": {"loguniform": [1e-4, 0.1]}}, num_samples=16)})
    story, noise = Story(folder, spec, began_ago=2500), random.Random(4)
    story.claim()
    for number in range(12):
        trial, lr = f"7c1e4_{number:05d}", 10 ** noise.uniform(-4, -1)
        about = {"trial": trial, "params": {"lr": lr, "width": noise.choice([64, 128, 256]), "optimizer": "adamw"}}
        story.append("trial", status="running", **about)
        story.start_workers(15, trial)
        ceiling, epochs = 0.97 - 0.07 * (math.log10(lr) + 2.6) ** 2, {4: 3, 10: 13, 11: 6}.get(number, 20)
        for epoch in range(1, epochs + 1):
            accuracy = ceiling * (1 - 0.7 * math.exp(-epoch * lr**0.25 * 1.3)) + noise.gauss(0, 0.004)
            metrics = {"epoch": epoch, "accuracy": accuracy, "loss": -1.9 * math.log(accuracy)}
            story.report(epoch, metrics, 11, trial, save=epoch == epochs)
        if number < 10:
            outcome = {"status": "errored", "error": "CUDA out of memory"} if number == 4 else {"status": "finished"}
            story.append("trial", metrics=metrics, iterations=epochs, **about, **outcome)
    return story


def night(folder, config, source=None, diverges_at=math.inf, steps=100):
    """The loss grows by orders of magnitude in the twenty steps before `diverges_at`."""
    spec = Spec("model:train", config, metric="loss", resume_from_checkpoint=source, keep_every_steps=20)
    story = Story(folder, spec, began_ago=600)
    story.claim()
    for step in range(story.start_workers(10) + 1, steps + 1):
        loss = (1 if source else 3) * math.exp(-step * config["lr"]) + 0.2
        loss *= 50 ** max(step - diverges_at + 20, 0)
        story.report(step, {"step": step, "loss": loss if step < diverges_at else math.nan}, save=step % 10 == 0)
        if step == diverges_at:
            story.append("diverged", trial="", metric="loss", step=step)
    return story
