"""Scripts that step a torch optimizer, on nodes that share no disk. Threads stand in for Ray's workers."""

import math
import re

import pytest

from airflow_provider_xtrain.results import read_metrics
from tests.support.script_kinds import KINDS, undisturbed_weights, weights_in
from tests.support.scripts import SAVES, TWO_NODES, texts_in


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_that_loses_its_nodes_in_a_save_goes_on_from_the_save_before(task, monkeypatch, capfd, kind):
    monkeypatch.setenv("KILL_AT", "9")
    assert task.attempt(TWO_NODES, **KINDS[kind]).cause == "crashed"
    assert len(task.committed_steps()) == 2
    task.lose_the_nodes()

    assert task.attempt(TWO_NODES, **KINDS[kind]) is None
    output = capfd.readouterr().out
    assert re.search(r"begins after step 6|resumes from \S+(checkpoint-6|last.ckpt)", output)
    assert "started over" not in task.log
    assert weights_in(task.artifacts()) == undisturbed_weights(kind, 2)
    if kind == "transformers":
        assert len(set(re.findall(r"ends with (-?[\d.]+)", output))) == 1
    if kind == "lightning":
        assert re.findall(r"loads step (\d+)", output) == ["3", "3"]
        assert not list(task.artifacts().rglob("last-v1.ckpt"))


def test_transformers_cannot_hide_a_nan_loss(task):
    script = task.code / "with_transformers.py"
    script.write_text(script.read_text().replace('{"lr": 0.03}', '{"lr": 1e30}'))

    assert task.attempt(**KINDS["transformers"] | {"args": ["--use_cpu", "--max_steps=12"]}).cause == "diverged"


def test_save_total_limit_frees_every_nodes_disk(task, monkeypatch):
    monkeypatch.setenv("KILL_AT", "12")
    task.attempt(TWO_NODES, **KINDS["transformers"])

    saves = {folder.name for folder in task.folder.glob("disks/node-1/*/work/out/checkpoint-*")}
    assert saves - {"checkpoint-12"} == {"checkpoint-3", "checkpoint-9"}


@pytest.mark.parametrize("kind", ["transformers", "lightning"])
def test_a_framework_that_is_killed_after_its_last_save_trains_no_further(task, kind):
    script = task.code / KINDS[kind]["script"]
    whole = script.read_text()
    script.write_text(whole + "raise OSError('the upload of the model failed')")
    task.attempt(**KINDS[kind])
    task.lose_the_nodes()
    script.write_text(whole)

    assert task.attempt(**KINDS[kind]) is None
    assert max(row["step"] for row in read_metrics(task.run.uri)) == 12
    assert weights_in(task.artifacts()) == undisturbed_weights(kind, 1)


def test_a_script_that_ignores_its_resume_args_is_stopped_before_it_saves(task, monkeypatch, capfd):
    monkeypatch.setenv("KILL_AT", "9")
    task.attempt(script="one_file.py")
    capfd.readouterr()

    failure = task.attempt(script="one_file.py", resume_args=["--lr", "0.05"])

    assert failure.permanent
    assert "without reading any restored file, such as out/ckpt.pt" in failure.message
    assert "step 3:" not in capfd.readouterr().out
    assert task.committed_steps() == [3, 6]


def test_a_pattern_that_misses_is_told_at_the_first_save(task, monkeypatch):
    monkeypatch.setenv("KILL_AT", "6")
    task.attempt(script="one_file.py", checkpoint_glob="out/*.pth")

    assert "the script saved out/ckpt.pt, and checkpoint_glob='out/*.pth' matches nothing yet" in task.log
    assert task.committed_steps() == [3]


LOGS_TO_TENSORBOARD = """
import torch
from torch.utils.tensorboard import SummaryWriter
from toy import Toy
toy, writer = Toy(), SummaryWriter()
for step in toy.saves():
    writer.add_scalar("val/loss", torch.tensor({3: 0.5, 6: 0.25, 9: 0.75, 12: float("nan")}[step]), step)
    torch.save(toy.state(), f"out/step-{step}.pt")
"""


def test_tensorboard_scalars_rank_the_checkpoints_and_reach_the_nan_check(task):
    assert task.source(LOGS_TO_TENSORBOARD, checkpoint_glob="out/step-*.pt", metric="val/loss") is None

    values = {row["step"]: row["val/loss"] for row in read_metrics(task.run.uri)}
    assert math.isnan(values.pop(12))
    assert values == {3: 0.5, 6: 0.25, 9: 0.75}
    assert {checkpoint.step: checkpoint.metrics["val/loss"] for checkpoint in task.kept}[6] == 0.25
    assert task.kept[-1].not_finite == "val/loss"


DOWNLOADS_FIRST = """
import pathlib, torch
from toy import Toy
pathlib.Path("data.bin").write_bytes(bytes(1 << 20))
toy, log = Toy(), open("progress", "a", buffering=1)
for step in toy.saves():
    print(step, file=log)
    torch.save(toy.state(), "out/ckpt.pt")
"""


def test_a_download_is_uploaded_once_and_an_open_log_puts_off_no_commit(task):
    assert task.source(DOWNLOADS_FIRST, keep_artifacts=False) is None

    assert task.committed_steps() == [3, 6, 9, 12]
    assert [name.split("/")[3][:6] for name in task.run.store.files() if name.endswith("data.bin")] == ["000001"]
    assert task.listing().items["progress"].size == len("3\n6\n9\n12\n")


STEPS = f"""{SAVES}
import threading, time, torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
def step():
    time.sleep(0.1)
    optimizer.step()
    time.sleep(0.1)
"""
FIVE_EPOCHS = """
for epoch in range(int(open(sys.argv[1]).read()) + 1 if sys.argv[1:] else 1, 6):
    step()
    save(f"epoch-{epoch}.pt", epoch)
"""
EPOCHS = {"checkpoint_glob": "epoch-*.pt", "resume_args": ["{checkpoint}"]}


def test_files_that_are_numbered_by_rank_are_one_save(task):
    source = STEPS + "for n in range(3): step(); save(f'optimizer_{os.environ[\"RANK\"]}.pt', n)"

    assert task.source(source, TWO_NODES, checkpoint_glob="*.pt") is None
    assert task.newest() == {"optimizer_0.pt": "2", "optimizer_1.pt": "2"}


def test_an_old_save_that_a_link_points_to_comes_back(task):
    source = STEPS + FIVE_EPOCHS + "    if epoch == 1: os.symlink('epoch-1.pt', 'best')\nkill_once()"
    assert task.source(source, **EPOCHS)
    task.lose_the_nodes()

    assert task.source(source, **EPOCHS) is None
    assert (task.artifacts() / "best").read_text() == "1"


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ("os.rename('epoch-1.pt', 'best.pt')", "best.pt"),
        ("for n in range(2, 6): os.remove(f'epoch-{n}.pt')", "epoch-1.pt"),
    ],
)
def test_a_script_may_end_by_choosing_a_save_that_retention_has_dropped(task, ending, left):
    assert task.source(STEPS + FIVE_EPOCHS + f"step()\n{ending}", **EPOCHS) is None
    assert texts_in(task.artifacts()) == {left: "1"}


def test_a_metric_ranks_only_the_weights_that_it_was_measured_on(task):
    source = """
for epoch, loss in enumerate([5, 4, 1, 3], 1):
    step()
    print("loss", loss)
    save("predictions.npy", epoch)
    if epoch % 2 == 0:
        save(f"epoch-{epoch}.pt", loss)
"""
    assert task.source(STEPS + source, **EPOCHS, metric="loss", metric_patterns={"loss": r"loss (\S+)"}) is None
    assert texts_in(task.download(task.result["best_checkpoint"])) == {"epoch-4.pt": "3"}


def test_a_thread_that_has_not_begun_to_write_puts_off_the_commit(task):
    source = """
for epoch, seconds in (1, 0), (2, 60):
    step()
    save("optimizer.pt", epoch)
    threading.Thread(target=lambda: (time.sleep(seconds), save("model.pt", epoch))).start()
    step(); step()
kill_once()
"""
    assert task.source(STEPS + source)
    assert task.newest() == {"model.pt": "1", "optimizer.pt": "1"}


def test_a_trackers_files_and_results_are_no_save(task):
    assert task.source(STEPS + "step(); save('wandb/run/state', 1); save('scores.json', 1); step(); kill_once()")
    assert task.kept == []


def test_a_script_that_resumes_by_itself_keeps_its_warm_start(task, capfd):
    base = task.folder / "base"
    base.mkdir()
    (base / "weights").write_text("tuned")
    source = STEPS + "base = open(sys.argv[1] + '/weights').read(); step(); save('adapter.pt', 1); step(); kill_once()"
    arguments = {"resume_from_checkpoint": str(base), "warm_start_args": ["{checkpoint}"]}
    assert task.source(source, **arguments)
    task.lose_the_nodes()

    assert task.source(source + "; print('merged with', base)", **arguments) is None
    assert "merged with tuned" in capfd.readouterr().out


def test_lightning_resumes_from_a_save_that_it_wrote_in_the_background(task, capfd):
    source = """
import lightning
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
class Slow(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(0.15)
        super().save_checkpoint(*args, **kwargs)
class Model(lightning.LightningModule):
    def training_step(self, batch):
        time.sleep(0.3)
        if self.global_step == 7:
            kill_once()
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
model = Model()
model.layer = torch.nn.Linear(1, 1)
trainer = lightning.Trainer(max_epochs=2, logger=False, plugins=[AsyncCheckpointIO(Slow())])
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 1)))
"""
    assert task.source(STEPS + source)
    assert task.source(STEPS + source) is None
    assert "resumes from checkpoints/epoch=0-step=4.ckpt" in capfd.readouterr().out
