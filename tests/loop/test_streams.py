"""Streams, and training for a number of steps."""

import itertools
import random
import threading
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from airflow_provider_xtrain.loop import Loop
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.runtime.coordinator import stopping
from airflow_provider_xtrain.runtime.coordinator.rendezvous import Rendezvous
from airflow_provider_xtrain.runtime.coordinator.stopping import Stopping
from tests.loop.support import Killed, attempt, attempt_on, checkpoints, history, seed_all, succeeded
from tests.support.runs import Job, new_run
from tests.support.waiting import wait_for


class Plain(IterableDataset):
    """It draws from the global RNG as it is read, as an augmentation does."""

    def __init__(self, length=5, first=0):
        self.length, self.first, self.reads = length, first, 0

    def __iter__(self):
        for index in range(self.length):
            self.reads += 1
            yield self.first + index + random.random()


class Stateful(Plain):
    """It counts its own passes."""

    at = passes = 0

    def __iter__(self):
        while self.at < self.length:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield 100 * self.passes + self.first + self.at + random.random()
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def train(loader, seen, die_at=None, steps=None, **options):
    """Adds each step's batch, and a number that the training draws, to `seen`."""
    seed_all(0)
    loop = Loop({}, **{"every_steps": 1, **options})
    for batch in (
        loop.steps(loader, steps) if steps else (batch for _ in loop.epochs(3) for batch in loop.batches(loader))
    ):
        if loop.step == die_at:
            raise Killed
        seen.append((loop.step, torch.as_tensor(batch).tolist(), random.random()))
    return seen


LOADERS = {
    "stateful": Stateful,
    "plain": Plain,
    "stateful in a loader": lambda: DataLoader(Stateful(10), batch_size=2),
    "list": lambda: [1, 2, 3, 4, 5],
    "map-style": lambda: DataLoader(range(10), batch_size=2, shuffle=True),
}


@pytest.mark.parametrize("steps", [None, 13])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_kill_at_every_step_changes_no_batch_and_no_random_number(tmp_path, kind, steps):
    expected, seen = train(LOADERS[kind](), [], steps=steps), []
    assert len(expected) == (steps or 15)
    for step in range(2, len(expected) + 1):
        with pytest.raises(Killed):
            train(LOADERS[kind](), seen, step, steps, folder=tmp_path)
    assert train(LOADERS[kind](), seen, steps=steps, folder=tmp_path) == expected


@pytest.mark.parametrize(
    ("kind", "reads", "words"),
    [(Stateful, 2, "goes on from its own state, after 3 batches"), (Plain, 5, "reads and drops 3 batches")],
)
def test_only_a_stream_without_state_is_read_again_and_the_log_says_so(tmp_path, capsys, kind, reads, words):
    with pytest.raises(Killed):
        train(kind(), [], 4, 5, folder=tmp_path)
    stream = kind()
    train(stream, [], steps=5, folder=tmp_path)
    log = capsys.readouterr().out
    assert (stream.reads, words in log, "The resume is exact:" in log) == (reads, True, True)


def test_a_stream_that_gives_other_batches_now_gets_a_warning(tmp_path, capsys):
    with pytest.raises(Killed):
        train(Plain(), [], 4, folder=tmp_path)
    train(Plain(first=50), [], folder=tmp_path)
    assert "NOT exact" in capsys.readouterr().out


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("first", [5, 7])
def test_a_higher_count_goes_on_in_the_same_pass(tmp_path, kind, first):
    expected = train(LOADERS[kind](), [], steps=12)
    seen = train(LOADERS[kind](), [], steps=first, folder=tmp_path)
    assert train(LOADERS[kind](), [], steps=first, folder=tmp_path) == []
    assert train(LOADERS[kind](), seen, steps=12, folder=tmp_path) == expected


@pytest.mark.parametrize("same_loader", [True, False])
@pytest.mark.parametrize("die_at", [3, 4, 5, 7])
def test_a_second_phase_goes_on_with_its_loader_or_begins_another(tmp_path, same_loader, die_at):
    def phases(seen, die_at=None, **options):
        seed_all(0)
        loop, first = Loop({}, every_steps=1, **options), Stateful()
        for loader, count in ((first, 3), (first if same_loader else Stateful(first=50), 9)):
            for batch in loop.steps(loader, count):
                if loop.step == die_at:
                    raise Killed
                seen.append(batch)
        return seen

    expected = phases([])
    assert int(expected[3]) == (4 if same_loader else 51)
    seen = []
    with pytest.raises(Killed):
        phases(seen, die_at, folder=tmp_path)
    assert phases(seen, folder=tmp_path) == expected


def test_a_checkpoint_has_only_the_values_that_were_logged_at_its_step(tmp_path):
    def validating():
        loop = Loop({}, every_steps=2)
        for _ in loop.steps(Plain(), 9):
            loop.log(loss=1 / loop.step, **({"validation": loop.step} if loop.step % 4 == 0 else {}))

    run = new_run(tmp_path)
    assert attempt(run, validating, Spec("a:b", keep_checkpoints=9)) is None
    saved = [
        (checkpoint.step, checkpoint.metrics.get("validation"), checkpoint.metrics["loss"])
        for checkpoint in checkpoints(run)
    ]
    assert saved == [(2, None, 1 / 2), (4, 4, 1 / 4), (6, None, 1 / 6), (8, 8, 1 / 8), (9, None, 1 / 9)]
    assert [row["epoch"] for row in history(run)] == [0] * 5 + [1] * 4


def _uneven(die_at=None):
    rank = dist.get_rank()
    return [int(batch) for _, batch, _ in train(Plain(3 + 2 * rank, first=10 * rank), [], die_at)]


def test_ranks_whose_streams_differ_in_length_end_each_epoch_together(tmp_path):
    run = new_run(tmp_path)
    attempt_on(2, run, partial(_uneven, die_at=3))
    assert succeeded(attempt_on(2, run, _uneven)) == [[2, *[0, 1, 2] * 2], [12, *[10, 11, 12] * 2]]


def _one_is_empty():
    return train(Plain(3 * dist.get_rank()), [])


def test_a_rank_without_data_fails_all_at_once(tmp_path):
    assert [
        "no batch on 1 of 2 ranks" in outcome.message for outcome in attempt_on(2, new_run(tmp_path), _one_is_empty)
    ] == [True] * 2


def _sharded(log, die_at=None):
    rank = dist.get_rank() if dist.is_initialized() else 0
    with log.open("a") as file, redirect_stdout(file):
        return train(Stateful(8, first=10 * rank), [], die_at, steps=6)


def test_another_worker_count_gets_a_warning(tmp_path):
    run = new_run(tmp_path / "run")
    log = tmp_path / "log"
    attempt_on(2, run, partial(_sharded, log, die_at=3))
    assert int(attempt(run, partial(_sharded, log))[0][1]) == 5  # two ranks had taken two each
    assert "that of 2 workers, and there are 1 now" in log.read_text()
    assert "NOT exact" in log.read_text()


def _batches_or_refusals():
    rank = dist.get_rank()
    cases = {
        "same": ([1, 2, 3], {}),
        "same and endless": (itertools.cycle([1, 2]), {}),
        "same on purpose": ([1, 2, 3], {"shared_stream": True}),
        "same at first": ([1, 2, 3 + rank], {}),
        "counter": (range(3), {}),
        "placeholder": ([0, 0, 0], {}),
        "partly opaque": ([(number, object()) for number in range(3)], {}),
    }
    outcomes = {}
    with mock.patch("airflow_provider_xtrain.loop.loop.current_session", return_value=None):
        for name, (stream, options) in cases.items():
            loop = Loop({}, **options)
            try:
                outcomes[name] = list(loop.steps(stream, 3))
            except InputError as error:
                outcomes[name] = f"At step {loop.step}: {error}"
    return outcomes


def test_the_same_stream_on_every_rank_is_refused_before_the_first_step(tmp_path):
    for rank, outcomes in enumerate(succeeded(attempt_on(2, new_run(tmp_path), _batches_or_refusals))):
        for name in ("same", "same and endless"):
            assert outcomes.pop(name).startswith("At step 0: Several ranks have the same stream")
        assert outcomes["same at first"] == [1, 2, 3 + rank]
        assert [len(batches) for batches in outcomes.values()] == [3] * 5


class Buffered(Stateful):
    """Its state leaves out the rows that wait in its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) == 3:
                yield buffer.pop(random.randrange(2))
        yield from buffer


@pytest.mark.parametrize("steps", [None, 13])
def test_a_stream_whose_state_leaves_out_a_buffer_gives_each_row_once(tmp_path, capsys, steps):
    expected, seen = train(Buffered(), [], steps=steps), []
    for step in range(2, len(expected) + 1):
        with pytest.raises(Killed):
            train(Buffered(), seen, step, steps, folder=tmp_path)
    assert train(Buffered(), seen, steps=steps, folder=tmp_path) == expected
    assert "NOT exact" not in capsys.readouterr().out


@pytest.mark.parametrize("first", [1, 2, 5, 7])
def test_a_higher_count_loses_no_row_of_a_buffer(tmp_path, first):
    seen = train(Buffered(), [], steps=first, folder=tmp_path)
    assert train(Buffered(), seen, steps=9, folder=tmp_path) == train(Buffered(), [], steps=9)


def test_a_stream_checkpoint_without_the_start_of_its_pass_also_falls_back(tmp_path):
    seen = []
    with pytest.raises(Killed):
        train(Buffered(), seen, 3, folder=tmp_path)
    file = max(tmp_path.glob("*/rank.0.pt"))
    content = torch.load(file, weights_only=False)
    del content["stream"]["start"], content["stream"]["taken"]
    torch.save(content, file)
    assert train(Buffered(), seen, folder=tmp_path) == train(Buffered(), [])


class Unloadable(Plain):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise IndexError


def test_a_stream_that_cannot_load_its_own_state_is_skipped(tmp_path):
    seen = []
    with pytest.raises(Killed):
        train(Unloadable(), seen, 3, folder=tmp_path)
    assert train(Unloadable(), seen, folder=tmp_path) == train(Unloadable(), [])


def test_a_stream_that_never_repeats_a_batch_keeps_its_own_place_without_skipping(tmp_path):
    with pytest.raises(Killed):
        train(Stateful(50), [], 21, 22, folder=tmp_path)
    stream = Stateful(50, first=1000)
    assert [int(batch) for _, batch, _ in train(stream, [], steps=22, folder=tmp_path)] == [1021, 1022]
    assert stream.reads < 10


def test_a_used_up_iterator_is_named_and_not_waited_for():
    with pytest.raises(InputError, match="used-up iterator"):
        list(Loop({}).steps(iter([1, 2]), 5))


@pytest.mark.parametrize("count", [-1, 2.5, "10", None])
def test_a_count_of_steps_is_a_whole_number(count):
    with pytest.raises(InputError, match="number of steps"):
        Loop({}).steps([1], count)


def test_epochs_and_steps_do_not_mix():
    loop = Loop({})
    list(loop.epochs(1))
    with pytest.raises(InputError, match="either epochs"):
        loop.steps([1], 5)


class Restarting:
    """Each iter() starts at 0, unless a state has just been loaded."""

    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 5:
            self.at += 1
            yield self.at

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.start = state


def test_a_stream_that_would_only_finish_the_old_pass_begins_the_next(tmp_path, capsys):
    seen = []
    with pytest.raises(Killed):
        train(Restarting(), seen, 6, folder=tmp_path)
    assert train(Restarting(), seen, folder=tmp_path) == train(Restarting(), [])
    assert "exact only if it was made before the first pass" in capsys.readouterr().out


@pytest.mark.parametrize(
    "batch", [torch.ones(1, 4)[:, -1], torch.from_numpy(np.zeros(0)), torch.ones((), dtype=torch.bfloat16), object()]
)
def test_any_batch_can_be_the_next_one_at_a_save(tmp_path, batch):
    assert len(list(Loop({}, every_steps=1, folder=tmp_path).steps([batch] * 3, 3))) == 3


def test_code_between_phases_takes_effect_once_if_the_first_ends_with_its_pass(tmp_path):
    def phases(die):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=8)
        loop, loader = Loop({"optimizer": optimizer}, every_seconds=1e-9, folder=tmp_path), [1, 2, 3]
        for _ in loop.steps(loader, 3):
            optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
        for _ in loop.steps(loader, 6):
            if die:
                raise Killed
        return optimizer.param_groups[0]["lr"]

    with pytest.raises(Killed):
        phases(die=True)
    assert phases(die=False) == 4


@pytest.mark.parametrize("trial", ["", "one"])
def test_a_validation_between_saves_reaches_tune_and_the_result_but_no_checkpoint(tmp_path, trial):
    def validating(session):
        loop = Loop({}, every_steps=4)
        for _ in loop.steps(Plain(), 8):
            if loop.step % 3 == 0:
                loop.log(validation=loop.step)
        return session.last_row.metrics.get("validation")

    run = new_run(tmp_path)
    job = Job(run, Spec("a:b", metric="validation"))
    assert job.train(validating, trial=trial) == [6 if trial else None]
    assert job.call(Rendezvous.remove_workers, trial)[1].metrics["validation"] == 6
    assert [checkpoint.metrics.get("validation") for checkpoint in checkpoints(run, trial)] == [None, None]
    assert "best_checkpoint is the latest" in job.log()


def test_a_stop_allows_for_long_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "STOP_SILENCE", 0)
    run = new_run(tmp_path)
    job = Job(run)

    def slow(session):
        loop, stop = Loop({}), threading.Thread(target=job.call, args=(Stopping.save_before_stop, None))
        for _ in loop.steps(Plain(), 2):
            if loop.step == 1:
                session.poller.longest_step = 30
                wait_for(lambda: job._coordinator._parts["Rendezvous"].groups[""].save_requests.longest_step)
                stop.start()
                wait_for(lambda: session.poller.save_requests)
                stop.join(0.2)
                assert stop.is_alive()
        stop.join()

    assert job.train(slow) == [None]
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [1, 2]
