"""FSDP2, and more than two ranks."""

import re
from functools import partial
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.loop.trees import map_tensors
from airflow_provider_xtrain.run.arguments.spec import Spec
from tests.loop.support import (
    attempt,
    attempt_on,
    kill_after_commit,
    make_model,
    newest,
    same,
    sharded,
    succeeded,
    train,
)
from tests.loop.test_streams import Buffered, Stateful
from tests.loop.test_streams import train as train_on_stream
from tests.support.runs import new_run


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="eager")


def _assert_a_kill_changes_nothing(tmp_path, ranks, points=(3, 6), **options):
    run = partial(train, length=20 * ranks, epochs=2, every_steps=1, **options)
    expected = succeeded(attempt_on(ranks, new_run(tmp_path / "undisturbed"), run))
    interrupted = new_run(tmp_path / "interrupted")
    for point in points:
        assert attempt_on(ranks, interrupted, partial(run, die_at=point, die=kill_after_commit)) == [None] * ranks
    for (weights, seen), (expected_weights, _) in zip(
        succeeded(attempt_on(ranks, interrupted, run)), expected, strict=True
    ):
        assert min(seen) == points[-1]
        assert same(weights, expected_weights)


def test_fsdp_resumes_exactly(tmp_path):
    _assert_a_kill_changes_nothing(tmp_path, 2, wrap=sharded, accumulate=2)


def test_replicated_shards_resume_exactly(tmp_path):
    _assert_a_kill_changes_nothing(tmp_path, 4, points=(3,), wrap=partial(sharded, shape=(2, 2)))


def test_three_ddp_ranks_resume_exactly(tmp_path):
    _assert_a_kill_changes_nothing(tmp_path, 3)


def _same_step_twice():
    model = DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(3))))
    Loop({"model": model})
    rows, gradients = torch.randn(4, 100, generator=torch.manual_seed(torch.distributed.get_rank())), []
    for _ in range(2):
        model(rows).square().sum().backward()
        gradients.append([tensor.grad.tolist() for tensor in model.parameters()])
        model.zero_grad()
    return gradients


def test_three_ddp_ranks_round_their_first_step_as_any_other(tmp_path):
    first, second = succeeded(attempt_on(3, new_run(tmp_path), _same_step_twice))[0]
    assert first == second


def test_compiled_ddp_resumes_exactly(tmp_path):
    _assert_a_kill_changes_nothing(tmp_path, 2, points=(3,), wrap=compiled)


def _loaded(wrap):
    """The weights and Adam's state as Loop restores them, after which training must work."""
    model = make_model()
    parallel = wrap(model)
    optimizer = torch.optim.AdamW(parallel.parameters())
    Loop({"model": parallel, "optimizer": optimizer})
    state = {"weights": dict(model.named_parameters()), "adam": optimizer.state_dict()["state"]}
    whole = map_tensors(lambda _, tensor: getattr(tensor, "full_tensor", tensor.clone)().tolist(), state)
    parallel(torch.randn(2, 4)).sum().backward()
    optimizer.step()
    return whole


def _unwrapped(model):
    return model


def test_shards_load_on_any_worker_count(tmp_path):
    run = new_run(tmp_path)
    (weights, _), _ = succeeded(attempt_on(2, run, partial(train, epochs=1, wrap=sharded)))
    expected, _ = succeeded(attempt_on(2, run, partial(_loaded, sharded)))
    assert expected["weights"]["0.weight"] == weights["0.weight"].tolist()
    assert len(expected["adam"]) == 6
    assert succeeded(attempt_on(3, run, partial(_loaded, sharded))) == [expected] * 3
    assert attempt(run, partial(_loaded, _unwrapped)) == expected


def test_a_ddp_checkpoint_loads_into_shards(tmp_path):
    run = new_run(tmp_path / "ddp")
    succeeded(attempt_on(2, run, partial(train, epochs=1)))
    expected = attempt(run, partial(_loaded, _unwrapped))
    assert succeeded(attempt_on(2, run, partial(_loaded, sharded))) == [expected] * 2
    warm = Spec("train:main", resume_from_checkpoint=str(newest(run)))
    (weights, _), _ = succeeded(attempt_on(2, new_run(tmp_path / "warm"), partial(_warm, sharded), warm))
    assert weights["0.weight"].tolist() == expected["weights"]["0.weight"]


def _warm(wrap):
    model = wrap(make_model())
    list(Loop({"model": model}).epochs(1))
    return {name: tensor.full_tensor().detach().numpy() for name, tensor in model.named_parameters()}, None


def test_the_manuals_recipe_joins_shards_with_plain_torch(tmp_path):
    run = new_run(tmp_path)
    (weights, _), _ = succeeded(attempt_on(2, run, partial(train, epochs=1, wrap=sharded)))
    manual = (Path(__file__).parents[3] / "docs" / "loop.md").read_text()
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "part-" in code]
    folder = newest(run)
    model = make_model()
    exec(recipe, {"torch": torch, "folder": folder, "model": model})
    assert same({name: tensor.numpy() for name, tensor in model.state_dict().items()}, weights)


def _tensor_parallel(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})


def _same_stream(wrap):
    return list(Loop({"model": wrap(make_model())}).steps([1, 2], 2))


def test_tensor_parallel_ranks_may_share_a_stream_and_fsdp_ranks_may_not(tmp_path):
    assert attempt_on(2, new_run(tmp_path / "tensor"), partial(_same_stream, _tensor_parallel)) == [[1, 2]] * 2
    for outcome in attempt_on(2, new_run(tmp_path / "fsdp"), partial(_same_stream, sharded)):
        assert "have the same stream" in outcome.message


def _buffered_on_one_rank(die_at=None):
    stream = Buffered(first=10) if torch.distributed.get_rank() else Stateful()
    return train_on_stream(stream, [], die_at, steps=9)


def test_all_ranks_skip_if_one_ranks_state_leaves_out_a_buffer(tmp_path):
    expected = succeeded(attempt_on(2, new_run(tmp_path / "undisturbed"), _buffered_on_one_rank))
    interrupted = new_run(tmp_path / "interrupted")
    attempt_on(2, interrupted, partial(_buffered_on_one_rank, die_at=8))
    assert succeeded(attempt_on(2, interrupted, _buffered_on_one_rank)) == [seen[7:] for seen in expected]
