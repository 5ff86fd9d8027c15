"""What a resumed sweep gives its trials. Tune's real controller saves and restores here, without a cluster."""

import itertools
from unittest.mock import Mock

import pytest
import ray
from ray import cloudpickle, tune
from ray.train._internal import storage
from ray.tune.execution import tune_controller as rays_controller
from ray.tune.experiment import Experiment
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator

from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.runtime.ray_compat.tune_controller import Controller
from airflow_provider_xtrain.runtime.tune import trial_runners
from tests.support.runs import Job, new_run


class Model(tune.Trainable):
    def step(self):
        return {"timesteps_this_iter": 10, "episodes_this_iter": 1}

    def save_checkpoint(self, folder):
        return {"weights": 1}

    def load_checkpoint(self, state):
        pass


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "init", Mock(side_effect=AssertionError("no cluster may start")))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(storage, "_get_ray_train_session_dir", lambda: str(tmp_path / "session"))
    monkeypatch.setattr("ray.tune.utils.date_str", lambda: "the-same-second")
    monkeypatch.setattr(rays_controller, "RayActorManager", Mock())
    monkeypatch.setattr(rays_controller, "_get_max_pending_trials", lambda _: 16)


class StoredSweep:
    """Keeps a sweep's last snapshot, as the run does."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.files = {}
        self.configs = b""
        self.attempts = itertools.count()

    def start(self, space, **options):
        storage_path = self.folder / str(next(self.attempts))
        (storage_path / "search").mkdir(parents=True)
        for name, data in self.files.items():
            (storage_path / "search" / name).write_bytes(data)
        hooks = Mock(sweep=Sweep(), stop_criteria={}, save_state=self.save_state, trial_statuses=dict)
        hooks.stored_configs = lambda _: cloudpickle.loads(self.configs)
        self.monkeypatch.setattr(Controller, "hooks", hooks, raising=False)
        resolvers = create_resolvers_map()
        config = inject_placeholders(space, resolvers)
        experiment = Experiment("search", Model, config=config, storage_path=str(storage_path))
        search = BasicVariantGenerator()
        controller = Controller(
            search_alg=search,
            placeholder_resolvers=resolvers,
            storage=experiment.storage,
            resume_config=tune.ResumeConfig() if self.files else None,
            resource_manager_factory=Mock,
            **options,
        )
        if not self.files:
            search.add_configurations([experiment])
        return controller

    def save_state(self, files, scheduler, configs):
        self.files = {file.name: file.read_bytes() for file in files}
        self.configs = cloudpickle.dumps(configs)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    return StoredSweep(tmp_path / "run", monkeypatch)


def draw(controller, count=1):
    for _ in range(count):
        controller._update_trial_queue()
    controller._snapshot()
    return controller.get_trials()


def test_a_resumed_trial_keeps_what_sample_from_drew_and_gets_the_programs_new_objects(sweep):
    numbers = itertools.count(1)
    data = {"first": object(), "second": object()}

    def space(attempt):
        return {
            "width": tune.sample_from(lambda _: next(numbers)),
            "layers": {0: tune.sample_from(lambda _: (8,) * next(numbers))},
            "data": [tune.choice([data[attempt]])],
        }

    draw(sweep.start(space("first")))
    draw(sweep.start(space("second")), count=0)
    (trial,) = sweep.start(space("second")).get_trials()

    assert trial.config == {"width": 1, "layers": {0: (8, 8)}, "data": [data["second"]]}


def test_a_resumed_trial_keeps_all_that_pbt_copied_into_it(sweep):
    data = {"first": object(), "second": object()}

    def space(attempt):
        return {
            "shape": tune.grid_search([{"layers": (8,), "kind": int, "clip": 1}, {"layers": (4, 4), "kind": float}]),
            "limit": 5,
            "data": data[attempt],
        }

    controller = sweep.start(space("first"))
    worse, better = draw(controller, count=2)
    worse.set_config({**better.config, "limit": None})
    worse.set_experiment_tag(f"{worse.experiment_tag}@perturbed[limit=None]")
    controller._mark_trial_to_checkpoint(worse)  # as when PBT pauses it
    draw(controller, count=0)

    resumed, _ = sweep.start(space("second")).get_trials()

    assert resumed.config == {"shape": {"layers": (4, 4), "kind": float}, "limit": None, "data": data["second"]}


def test_a_resumed_trial_keeps_the_start_value_that_pbt_drew(sweep):
    def start():
        pbt = PopulationBasedTraining(metric="score", mode="max", hyperparam_mutations={"lr": tune.uniform(0, 1)})
        return sweep.start({"kind": int}, scheduler=pbt)

    (trial,) = draw(start())
    (resumed,) = start().get_trials()

    assert resumed.config == trial.config


def test_sweeps_of_one_name_that_began_in_the_same_second_keep_their_own_search(sweep, tmp_path, monkeypatch):
    other = StoredSweep(tmp_path / "other-run", monkeypatch)
    draw(sweep.start({"lr": tune.grid_search([1, 2, 3])}))
    others_controller = other.start({"lr": tune.grid_search([7, 8, 9])})
    others_controller._session_str = "9999"  # as after a retry of that task
    draw(others_controller)

    trials = draw(sweep.start({"lr": tune.grid_search([1, 2, 3])}), count=2)

    assert [trial.config["lr"] for trial in trials] == [1, 2, 3]


def test_a_resumed_class_goes_on_counting_its_timesteps_and_episodes(tmp_path):
    job = Job(new_run(tmp_path / "run"), Spec("a:b", sweep=Sweep()))
    totals = []

    def train_two_steps(session):
        for row in itertools.islice(trial_runners._run_class(Model(), session), 2):
            totals.append((row.metrics["timesteps_total"], row.metrics["episodes_total"]))
        session.flush()
        raise RuntimeError("boom")

    job.train(train_two_steps, trial="a")
    job.train(train_two_steps, trial="a")

    assert totals == [(10, 1), (20, 2), (30, 3), (40, 4)]
