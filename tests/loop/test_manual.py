import torch

from airflow_provider_xtrain.results import read_metrics
from tests.loop.support import attempt, newest
from tests.support.docs import run_block
from tests.support.runs import new_run


def test_the_manuals_loop_trains_and_its_weights_load_elsewhere(tmp_path):
    x = torch.randn(64, 1)
    names = {
        "make_model": lambda: torch.nn.Linear(1, 1),
        "data": torch.utils.data.TensorDataset(x, 2 * x),
        "criterion": torch.nn.MSELoss(),
        "evaluate": lambda model: model.weight.item(),
    }
    train, run = run_block("docs/loop.md", 0, **names)["train"], new_run(tmp_path)
    assert attempt(run, lambda: train({"lr": 0.1, "epochs": 2})) is None

    model = torch.nn.Linear(1, 1)
    run_block("docs/loop.md", 2, torch=torch, model=model, folder=newest(run))
    assert model.weight.item() == read_metrics(run.uri)[-1]["accuracy"]
