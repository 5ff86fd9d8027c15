"""A learning rate that the code has changed takes effect on a resume."""

import json
from contextlib import suppress

import pytest
import torch
from torch.optim import lr_scheduler

from airflow_provider_xtrain.loop import Loop
from tests.loop.support import Killed

SCHEDULES = {
    "none": lambda optimizer, lr: None,
    "step": lambda optimizer, lr: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warm-up": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1)),
    "one cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=9),
    "cyclic": lambda optimizer, lr: lr_scheduler.CyclicLR(optimizer, lr, 5 * lr, 3),
    "plateau": lambda optimizer, lr: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "sequence": lambda optimizer, lr: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 4)], [5]
    ),
}


def rates(kind, lr, folder=None, die_at=None):
    model, seen = torch.nn.Linear(1, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    schedule = SCHEDULES[kind](optimizer, lr)
    loop = Loop({"optimizer": optimizer, **({"schedule": schedule} if schedule else {})}, every_steps=1, folder=folder)
    with suppress(Killed):
        for _ in loop.epochs(2):
            for _ in loop.batches(torch.utils.data.DataLoader(range(4))):
                if loop.step == die_at:
                    raise Killed
                seen[loop.step] = optimizer.param_groups[0]["lr"]
                optimizer.step()
                if schedule:
                    schedule.step(*[1.0] * (kind == "plateau"))
    return seen


@pytest.mark.parametrize("kind", SCHEDULES)
def test_the_schedule_goes_on_as_if_it_had_begun_with_the_new_rate(tmp_path, capsys, kind):
    rates(kind, 0.1, tmp_path, die_at=4)
    resumed = rates(kind, 0.03, tmp_path, die_at=7) | rates(kind, 0.03, tmp_path)
    assert resumed == pytest.approx({step: rate for step, rate in rates(kind, 0.03).items() if step >= 4})
    assert capsys.readouterr().out.count("The learning rate of 'optimizer' was") == 1


@pytest.mark.parametrize(
    ("kind", "rate", "words"), [("step", 0.015, "is now [0.03]"), ("none", 0.1, "goes on as saved")]
)
def test_a_checkpoint_that_does_not_record_the_codes_rate(tmp_path, capsys, kind, rate, words):
    rates(kind, 0.1, tmp_path, die_at=4)
    file = max(tmp_path.glob("*/loop.json"))
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "rates"}))
    assert rates(kind, 0.03, tmp_path)[4] == pytest.approx(rate)
    assert words in capsys.readouterr().out


def test_a_peak_that_is_set_apart_from_the_base_rate_takes_effect(tmp_path, monkeypatch):
    def cyclic(optimizer, lr):
        return lr_scheduler.CyclicLR(optimizer, 0.001, lr, 3)

    monkeypatch.setitem(SCHEDULES, "peak", cyclic)
    rates("peak", 0.1, tmp_path, die_at=4)
    assert list(rates("peak", 0.5, tmp_path).values()) == list(rates("peak", 0.5).values())[3:]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, lr: lr_scheduler.CyclicLR(optimizer, lr, 0.1, 3),
        lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, div_factor=0.1 / lr),
        lambda optimizer, lr: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4, eta_min=0.00005),
    ],
)
def test_a_new_base_rate_does_not_scale_a_schedules_peak_or_floor(tmp_path, monkeypatch, schedule):
    monkeypatch.setitem(SCHEDULES, "bounded", schedule)
    rates("bounded", 0.0001, tmp_path, die_at=4)
    expected = {step: rate for step, rate in rates("bounded", 0.01).items() if step >= 4}
    assert rates("bounded", 0.01, tmp_path) == pytest.approx(expected)
