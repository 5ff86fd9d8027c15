"""Which of a script's files are its weights, which saves are old, and what it gets on a resume."""

import re

import pytest

from tests.support.scripts import SAVES, TWO_NODES, texts_in

STEPS = f"""{SAVES}
import time, torch
weights = torch.nn.Parameter(torch.zeros(1000))
weights.grad = torch.ones(1000)
optimizer = torch.optim.SGD([weights])
def step():
    time.sleep(0.1)
    optimizer.step()
    time.sleep(0.1)
"""
FIVE_FOLDS = """
names = [sys.argv[1].format(fold) for fold in range(5)]
for fold, name in enumerate(names):
    if not os.path.exists(name):
        print("training fold", fold)
        save(f"draft-{fold}", fold)
        if fold == 4:
            kill_once()
        os.renames(f"draft-{fold}", name)
        os.system("true")  # the script waits here for a scan, so that each fold has its own commit
"""


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("fold*/best.pt", "fold{}/best.pt"),
        ("runs/*/epoch-*.pt", "runs/{}/epoch-9.pt"),
        ("model_seed*.pt", "model_seed{}.pt"),
        ("fold_*", "fold_{}/model.pt"),
    ],
)
def test_each_model_of_a_script_survives_retention_and_is_in_the_artifacts(task, capfd, pattern, name):
    arguments = {"checkpoint_glob": pattern, "args": [name], "keep_checkpoints": 1}
    assert task.source(SAVES + FIVE_FOLDS, **arguments)
    task.lose_the_nodes()

    assert task.source(SAVES + FIVE_FOLDS, **arguments) is None
    assert capfd.readouterr().out.count("training fold 0") == 1
    assert texts_in(task.artifacts()) == {name.format(fold): str(fold) for fold in range(5)}


def test_only_the_last_save_of_each_model_is_in_the_artifacts(task):
    source = "for fold in 0, 1:\n    for epoch in 1, 2: save(f'fold{fold}/epoch-{epoch}.pt', epoch)"

    assert task.source(SAVES + source, checkpoint_glob="fold*/epoch-*.pt") is None
    assert texts_in(task.artifacts()) == {"fold0/epoch-2.pt": "2", "fold1/epoch-2.pt": "2"}


@pytest.mark.parametrize(
    ("pattern", "artifacts"),
    [("fold*/step-*/model.pt", ["fold0/step-2/model.pt", "fold1/step-2/model.pt"]), ("fold1/step-*/model.pt", [])],
)
def test_folders_that_are_named_for_a_step_hold_saves_of_one_model(task, pattern, artifacts):
    source = "for fold in sys.argv[1:]:\n    for step in 1, 2: save(f'fold{fold}/step-{step}/model.pt', step)"

    assert task.source(SAVES + source, checkpoint_glob=pattern, args=[0, 1] if artifacts else [1]) is None
    assert sorted(texts_in(task.artifacts())) == artifacts


def test_the_log_says_once_that_a_save_is_taken_for_an_older_one(task, capfd):
    task.source(SAVES + FIVE_FOLDS, checkpoint_glob="model_*.pt", args=["model_{}.pt"])

    output = capfd.readouterr().out
    assert "model_0.pt is an older save" in output
    assert output.count("is an older save") == 1


TWO_TRAINERS = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
for fold in 0, 1:
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (32, 8))]
    arguments = TrainingArguments(
        f"fold{fold}", use_cpu=True, max_steps=12, learning_rate=0.03, save_steps=3, eval_steps=3,
        eval_strategy="steps", load_best_model_at_end=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows[:16], eval_dataset=rows[16:])
    trainer.train()
    print(f"fold {fold} ends with {sum(weights.sum().item() for weights in model.parameters())!r}")
kill_once()
"""


@pytest.mark.slow
def test_a_trainer_of_an_earlier_fold_finds_its_best_save_after_a_resume(task, capfd):
    assert task.source(SAVES + TWO_TRAINERS, checkpoint_glob="fold*/checkpoint-*")
    task.lose_the_nodes()

    assert task.source(SAVES + TWO_TRAINERS, checkpoint_glob="fold*/checkpoint-*") is None
    undisturbed, resumed = re.findall(r"fold 0 ends with (-?[\d.]+)", capfd.readouterr().out)
    assert resumed == undisturbed
    assert "fold0/checkpoint-3" in task.listing().best


EVALUATES_MORE_OFTEN_THAN_IT_SAVES = """
torch.distributed.init_process_group("gloo")
for epoch, loss in enumerate([1, 4, 2, 3, 0], 1):
    torch.distributed.barrier()
    step()
    print("loss", loss)
    if os.environ["RANK"] == "0":
        save(sys.argv[1], str(epoch) * int(sys.argv[2]))
        if epoch % 2 == 0:
            save("model.pt", str(loss) * 4000)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(("name", "size", "nodes"), [("preds.npy", 9000, [0]), ("preds.pt", 900, TWO_NODES)])
def test_predictions_do_not_pass_for_the_weights(task, name, size, nodes):
    source = STEPS + EVALUATES_MORE_OFTEN_THAN_IT_SAVES
    arguments = {"args": [f"eval/{name}", size], "metric": "loss", "metric_patterns": {"loss": r"loss (\S+)"}}
    assert task.source(source, nodes, **arguments) is None

    best = task.run.journal.read().checkpoint_at(task.result["best_checkpoint"])
    assert best.metrics["loss"] == 3
    assert texts_in(task.download(best.path))["model.pt"] == "3" * 4000


def test_a_resume_gets_the_weights_and_not_the_predictions_that_followed_them(task, capfd):
    source = "step(); save('model.pt', 'w' * 4000); step(); save('preds.npy', 1); step(); kill_once()"
    assert task.source(STEPS + source)

    assert (
        task.source("import sys; print(len(open(sys.argv[1]).read()), 'bytes')", resume_args=["{checkpoint}"]) is None
    )
    assert "4000 bytes" in capfd.readouterr().out


TRAINS_A_HEAD = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--base")
parser.add_argument("--resume")
options = parser.parse_args()
base = open(options.base + "/weights").read() if options.base else "random"
"""
SAVES_ITS_HEAD = """
if options.resume:
    print("goes on with", base, open(options.resume).read())
save("draft", "head")
os.rename("draft", "head-1")
kill_once()
"""
REPORTS_ITS_HEAD = """
import ray.train
if options.resume:
    print("goes on with", base, open(options.resume + "/head").read())
save("out/head", "head")
ray.train.report({}, ray.train.Checkpoint.from_directory("out"))
assert options.resume
"""


@pytest.fixture
def warm_start(task):
    base = task.folder / "base"
    base.mkdir()
    (base / "weights").write_text("tuned")
    return {
        "resume_from_checkpoint": str(base),
        "warm_start_args": ["--base", "{checkpoint}"],
        "resume_args": ["--resume", "{checkpoint}"],
    }


@pytest.mark.parametrize(
    ("saving", "pattern"), [(SAVES_ITS_HEAD, "head-*"), (REPORTS_ITS_HEAD, None)], ids=["saves", "reports"]
)
def test_a_resume_gets_the_warm_start_again(task, capfd, warm_start, saving, pattern):
    source = SAVES + TRAINS_A_HEAD + saving
    assert task.source(source, checkpoint_glob=pattern, **warm_start)
    task.lose_the_nodes()

    assert task.source(source, checkpoint_glob=pattern, **warm_start) is None
    assert "goes on with tuned head" in capfd.readouterr().out


def test_a_resume_that_reads_only_its_warm_start_is_stopped(task, warm_start):
    assert task.source(SAVES + TRAINS_A_HEAD + SAVES_ITS_HEAD, checkpoint_glob="head-*", **warm_start)

    failure = task.source(SAVES + TRAINS_A_HEAD + "save('head-2', 'anew')", checkpoint_glob="head-*", **warm_start)

    assert "without reading any restored file, such as head-1" in failure.message
