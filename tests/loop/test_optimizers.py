"""What a resume does to an optimizer: its tensors' types, its memory, and settings that the code has changed."""

import json
import weakref
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.run.arguments.spec import Spec
from tests.loop.support import attempt, newest
from tests.support.runs import new_run


class MasterWeights(torch.optim.Optimizer):
    """Keeps fp32 weights and a whole-number count for each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(master=parameter.float(), counts=[torch.tensor(1000)])
            state["counts"][0] += 1
            state["master"] -= 1e-3 * parameter.grad.float()
            parameter.copy_(state["master"])


class Wrapper:
    def __init__(self, inner):
        self.inner = inner
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


def train(make_optimizer, steps, make_schedule=None, dtype=torch.float32, wrap=False, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4).to(dtype)
    optimizer = make_optimizer(model.parameters())
    objects = {"optimizer": Wrapper(optimizer) if wrap else optimizer, "model": model}
    if make_schedule:
        objects["schedule"] = make_schedule(optimizer)
    for _ in Loop(objects, **options).steps(range(100), steps):
        optimizer.zero_grad()
        model(torch.randn(2, 4, dtype=dtype)).square().sum().backward()
        optimizer.step()
        if make_schedule:
            objects["schedule"].step()
    return optimizer


@pytest.mark.parametrize("wrap", [False, True])
def test_an_optimizers_tensors_come_back_in_their_saved_types(tmp_path, wrap):
    run = partial(train, MasterWeights, dtype=torch.bfloat16, wrap=wrap)
    run(3, folder=tmp_path)
    resumed = run(6, folder=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), run(6).state_dict(), rtol=0, atol=0)


def test_the_state_follows_a_model_that_the_code_has_given_another_type(tmp_path):
    train(Adam, 2, folder=tmp_path)
    optimizer = train(Adam, 4, dtype=torch.bfloat16, folder=tmp_path)
    assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == torch.bfloat16


def test_a_buffer_comes_back_in_its_saved_type(tmp_path):
    def resumed_buffer():
        model = torch.nn.BatchNorm1d(1).bfloat16()
        for _ in Loop({"model": model}, folder=tmp_path).epochs(1):
            model.running_mean = torch.tensor([1.0001])
        return model.running_mean

    torch.testing.assert_close(resumed_buffer(), resumed_buffer(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [False, True])
def test_the_second_load_of_a_resume_frees_the_state_of_the_first(tmp_path, wrap):
    model = torch.nn.Linear(4, 4)
    optimizer = Adam(model.parameters())
    objects = {"optimizer": Wrapper(optimizer) if wrap else optimizer, "schedule": lr_scheduler.StepLR(optimizer, 9)}
    train(Adam, 2, partial(lr_scheduler.StepLR, step_size=9), folder=tmp_path)
    loop = Loop(objects, folder=tmp_path)
    first = weakref.ref(optimizer.state[model.weight]["exp_avg"])
    held_twice = []
    optimizer.register_load_state_dict_pre_hook(lambda *_: held_twice.append(first() is not None))
    list(loop.steps(range(100), 1))
    list(loop.steps(range(100), 2))
    assert held_twice == [False]
    assert optimizer.state[model.weight]["step"] == 2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (AdamW, {"weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}),
        (Adam, {"amsgrad": True}),
        (SGD, {"momentum": 0.5, "nesterov": True}),
        (RMSprop, {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_setting_that_the_code_has_changed_applies(tmp_path, capsys, kind, changes):
    train(kind, 2, folder=tmp_path)
    for steps in (4, 6):
        group = train(partial(kind, **changes), steps, folder=tmp_path).param_groups[0]
        assert {key: group[key] for key in changes} == changes
    assert capsys.readouterr().out.count("and is now") == len(changes)


def test_a_setting_that_only_the_training_has_changed_stays_as_saved(tmp_path):
    def weight_decay():
        optimizer = AdamW(torch.nn.Linear(1, 1).parameters())
        for _ in Loop({"optimizer": optimizer}, folder=tmp_path).epochs(1):
            optimizer.param_groups[0]["weight_decay"] = 0.5
        return optimizer.param_groups[0]["weight_decay"]

    assert [weight_decay(), weight_decay()] == [0.5, 0.5]


def test_a_checkpoint_that_does_not_record_the_codes_settings_keeps_its_own(tmp_path, capsys):
    train(AdamW, 2, folder=tmp_path)
    file = max(tmp_path.glob("*/loop.json"))
    fields = json.loads(file.read_text())
    del fields["settings"]
    file.write_text(json.dumps(fields))
    assert train(partial(AdamW, weight_decay=0.3), 4, folder=tmp_path).param_groups[0]["weight_decay"] == 0.01
    assert "goes on as saved" in capsys.readouterr().out


def warm_up_and_cosine(optimizer, length):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, length)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


@pytest.mark.parametrize(
    ("kind", "before", "now"),
    [
        (lr_scheduler.CosineAnnealingLR, {"T_max": 4}, {"T_max": 12, "eta_min": 1e-4}),
        (lr_scheduler.StepLR, {"step_size": 2}, {"step_size": 2, "gamma": 0.5}),
        (lr_scheduler.OneCycleLR, {"max_lr": 0.1, "total_steps": 5}, {"max_lr": 0.1, "total_steps": 12}),
        (warm_up_and_cosine, {"length": 2}, {"length": 10}),
    ],
)
def test_a_changed_schedule_goes_on_as_if_it_had_begun_so(tmp_path, kind, before, now):
    train(Adam, 4, partial(kind, **before), folder=tmp_path)
    resumed = train(Adam, 8, partial(kind, **now), folder=tmp_path).param_groups[0]
    expected = train(Adam, 8, partial(kind, **now)).param_groups[0]
    assert (resumed["lr"], *resumed["betas"]) == pytest.approx((expected["lr"], *expected["betas"]))


@pytest.mark.parametrize(("names", "rate"), [(["optimizer"], 0.04), (["optimizer", "schedule"], 0.01)])
def test_a_warm_start_of_the_optimizer_keeps_the_codes_settings(tmp_path, names, rate):
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    first = new_run(tmp_path / "first")
    attempt(first, partial(train, AdamW, 2, halving))
    warm = partial(train, partial(AdamW, lr=0.08, weight_decay=0.3), 1, halving, warm_start=names)
    optimizer = attempt(new_run(tmp_path / "second"), warm, Spec("a:b", resume_from_checkpoint=str(newest(first))))
    group = optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"]) == pytest.approx((rate, 0.3))
    assert optimizer.state_dict()["state"][0]["step"] == 3


@pytest.mark.parametrize("before", [None, partial(lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=9)])
@pytest.mark.parametrize(
    "now",
    [
        None,
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (step + 1)),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
    ],
)
def test_a_schedule_that_a_warm_start_does_not_load_runs_as_the_code_set_it(tmp_path, before, now):
    first = new_run(tmp_path / "first")
    attempt(first, partial(train, AdamW, 2, before))
    finetune = partial(train, partial(AdamW, lr=0.08), 3, now, warm_start=["optimizer"])
    optimizer = attempt(new_run(tmp_path / "second"), finetune, Spec("a:b", resume_from_checkpoint=str(newest(first))))
    assert optimizer.state_dict()["param_groups"] == finetune().state_dict()["param_groups"]
    assert optimizer.state_dict()["state"][0]["step"] == 5
