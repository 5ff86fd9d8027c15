"""Every release finishes the `Loop` runs in tests/fixtures. Never change one: a new format gets a new folder."""

import shutil
from functools import partial

import numpy as np
import pytest

from tests.loop.support import attempt_on, history, succeeded, train
from tests.support.released import FIXTURES
from tests.support.runs import new_run


@pytest.mark.parametrize("number", [1])
def test_a_stored_loop_of_two_ranks_ends_like_an_undisturbed_one(tmp_path, number):
    """It was killed in its second epoch, after the checkpoint of step 6."""
    stored = new_run(shutil.copytree(FIXTURES / f"format-{number}-loop", tmp_path / "stored"))
    undisturbed, function = new_run(tmp_path / "undisturbed"), partial(train, length=40, accumulate=2, every_steps=1)
    outcomes = [succeeded(attempt_on(2, run, function)) for run in (stored, undisturbed)]

    for (weights, seen), (expected_weights, expected_seen) in zip(*outcomes, strict=True):
        assert seen == {step: samples for step, samples in expected_seen.items() if step > 6}
        for name in ("0.weight", "1.weight", "1.running_var", "3.weight", "3.bias"):
            # Not bit for bit: the first six steps were computed on another CPU.
            np.testing.assert_allclose(weights[name], expected_weights[name], rtol=1e-3, atol=1e-4)
    assert history(stored, "step", "epoch") == history(undisturbed, "step", "epoch")
    assert history(stored, "lr")[::5] == history(undisturbed, "lr")[::5]  # it is logged at each epoch's first step
