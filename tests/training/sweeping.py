"""Tune functions and classes that count, and the objects of sweeps that plain data cannot describe."""

import json
import os
import time
from pathlib import Path

from ray import tune
from tracing import folder_with, note, once, read, wait_at


def take_step(config, step):
    who = {"is_last": True, "x": config["x"], "trial": os.environ["XTRAIN_RUN_ID"].partition("-")[2]}
    own_place = place_of(config, who["trial"])
    is_bad = step - 1 in config.get("raise_after", []) and config["x"] in config.get("bad", [config["x"]])
    if is_bad and once(config, f"raise-{who['trial']}-{step}"):
        raise ValueError(f"no step {step}")
    for gate, (place, at) in enumerate(config.get("wait_before", [])):
        if (place, at) == (own_place, step):
            wait_at(config, gate, **who)
    note(config, "step", **who, step=step, y=config.get("y"))
    time.sleep(config.get("pause", 0))
    greeting = Path(os.environ["XTRAIN_CODE_DIR"], "greeting.txt").read_text().strip()
    return {"step": step, "loss": config["x"] + 1 / step, "greeting": greeting}


def place_of(config, trial):
    """1 for the first trial that started, and so on."""
    path = Path(config["trace"], "order.txt")
    with path.open("a+") as file:
        file.seek(0)
        if trial not in file.read().split():
            file.write(f"{trial}\n")
    return path.read_text().split().index(trial) + 1


def function(config):
    checkpoint = tune.get_checkpoint()
    state = read(checkpoint, "state") if checkpoint else {"step": 0, "path": []}
    note(
        config,
        "start",
        step=state["step"],
        total=len(state["path"]),
        trial=os.environ["XTRAIN_RUN_ID"].partition("-")[2],
    )
    for step in range(state["step"] + 1, config["steps"] + 1):
        metrics = take_step(config, step)
        state = {"step": step, "path": [*state["path"], config["x"]]}
        if "made_by" in config:
            metrics["made_by"] = config["made_by"].pid
        with folder_with(state=state) as folder:
            tune.report({**metrics, "path": state["path"]}, checkpoint=tune.Checkpoint.from_directory(folder))


def validates_at_the_end(config):
    for step in range(150):
        tune.report({"step": step})
    return {"loss": config["x"]}


def die_once_as_a_trial():
    """As Ray's set-up hook: the first trial's process dies in its constructor."""
    setup = tune.Trainable.__init__

    def die(*arguments, **named):
        if once({"trace": os.environ["DIE_ONCE_AS_A_TRIAL"]}, "death"):
            os._exit(1)
        setup(*arguments, **named)

    tune.Trainable.__init__ = die


class WithDict(tune.Trainable):
    def setup(self, config):
        self.count = 0

    def step(self):
        metrics = take_step(self.config, self.count + 1)
        self.count += 1
        return {**metrics, "done": self.count == self.config.get("steps")}

    def save_checkpoint(self, folder):
        return {"count": self.count}

    def load_checkpoint(self, state):
        self.count = state["count"]


class WithFolder(WithDict):
    def save_checkpoint(self, folder):
        Path(folder, "count").write_text(json.dumps(self.count))

    def load_checkpoint(self, folder):
        self.count = json.loads(Path(folder, "count").read_text())


class Maker:
    def __init__(self):
        self.pid = os.getpid()


def space_with_objects():
    return {"x": tune.grid_search([1, 2]), "made_by": Maker()}


def telling_optuna(trace):
    """Optuna, writing down how many results it knows whenever it is asked for a trial."""
    from ray.tune.search.optuna import OptunaSearch

    class Telling(OptunaSearch):
        def suggest(self, trial_id):
            known = sum(trial.value is not None for trial in self._ot_study.trials)
            note({"trace": trace}, "suggest", known=known)
            return super().suggest(trial_id)

    return Telling(seed=1)


def stored(config):
    """The sweep in tests/fixtures, whose first attempt ended at x=2, after step 2."""
    attempt = int(os.environ["XTRAIN_ATTEMPT"])
    checkpoint = tune.get_checkpoint()
    taken_in = read(checkpoint, "state") if checkpoint else []
    while len(taken_in) < 3:
        if (attempt, config["x"], len(taken_in)) == (1, 2, 2):
            raise ValueError("no step 3")
        taken_in = [*taken_in, attempt]
        with folder_with(state=taken_in) as folder:
            tune.report({"loss": -config["x"], "taken_in": taken_in}, checkpoint=tune.Checkpoint.from_directory(folder))


class Counter(tune.Callback):
    def __init__(self, word):
        self.word, self.seen = word, set()

    def on_trial_result(self, iteration, trials, trial, result, **_):
        self.seen.add((trial.trial_id, result["training_iteration"]))

    def on_experiment_end(self, trials, **_):
        print(self.word, len(self.seen), "results")

    def get_state(self):
        return {"seen": self.seen}

    def set_state(self, state):
        self.seen = state["seen"]


class FailsAtTheEnd(tune.Callback):
    def on_trial_complete(self, **_):
        raise ConnectionError("the tracker is down")
