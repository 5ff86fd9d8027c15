"""How a script runs, and when its save is over if it steps no torch optimizer."""

import json
import multiprocessing.connection
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from airflow_provider_xtrain.results import read_metrics
from airflow_provider_xtrain.run.history.rows import read_lines
from tests.support.docs import ROOT
from tests.support.released import FIXTURES
from tests.support.runs import new_run
from tests.support.scripts import ONE_NODE, ONE_RANK, TWO_NODES, texts_in


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saver(task, options, nodes=ONE_RANK, **arguments):
    given = {"checkpoint_glob": "out/step-*", "resume_args": ["--resume", "{checkpoint}"], **arguments}
    return task.attempt(nodes, script="saver.py", args=["--trace", task.folder / "trace", *options.split()], **given)


def files_of(step, ranks):
    return {name: str(step) for rank in range(ranks) for name in (f"rank-{rank}", f"nested/more-{rank}")}


@pytest.mark.parametrize(
    ("options", "nodes", "writers"),
    [
        ("", TWO_NODES, 2),
        slow("--delete after", ONE_NODE, 2),
        ("--delete before", TWO_NODES, 2),
        slow("--delete before --writers first", TWO_NODES, 1),
        slow("--delete each-file", TWO_NODES, 2),
        slow("--delete rm", ONE_RANK, 1),
        ("--save rename --delete after", TWO_NODES, 2),
        slow("--save rename --writers first", TWO_NODES, 1),
        ("--end raise", ONE_RANK, 1),
        ("--end sigterm", ONE_RANK, 1),
    ],
)
def test_a_script_that_ends_during_a_save_resumes_from_the_save_before(task, capfd, options, nodes, writers):
    failure = saver(task, f"--end-at 3 {options}", nodes)

    assert failure.cause == ("user_error" if "raise" in options else "crashed")
    assert task.newest() == files_of(2, writers)

    assert saver(task, f"--end-at 3 {options}", nodes) is None
    assert task.newest() == files_of(4, writers)
    assert [checkpoint.step for checkpoint in task.run.journal.read().kept()][-1] == 4
    output = capfd.readouterr().out
    for rank in range(len(nodes)):
        assert re.search(f"rank {rank} resumed from /.*/out/step-2 with {2 * writers} files", output)


@pytest.mark.parametrize(("save", "name"), [slow("file", "step-2.pt"), ("replace", "step-last.pt")])
def test_a_checkpoint_may_be_one_file(task, save, name):
    assert saver(task, f"--save {save} --end-at 3", TWO_NODES)
    assert task.newest() == {name: "2"}

    assert saver(task, f"--save {save}", TWO_NODES) is None
    assert list(task.newest().values()) == ["4"]


def test_only_a_save_with_its_marker_is_committed(task):
    assert saver(task, "--save marker --end-at 3", TWO_NODES, checkpoint_marker="DONE")
    assert task.newest() == files_of(2, 2) | {"DONE": "2"}


WAITS_FOR_ITS_COMMIT = """
import os, pathlib, time
os.makedirs("out/{folder}")
pathlib.Path("out/{folder}/weights").write_text("1")
{end_of_save}
give_up = time.time() + {seconds}
while len(os.listdir(os.environ["XTRAIN_RUN_URI"] + "/journal")) < 2 and time.time() < give_up:
    time.sleep(0.05)
os._exit(1)
"""


@pytest.mark.parametrize(
    ("folder", "end_of_save", "marker"),
    [("tmp", "os.rename('out/tmp', 'out/step-1')", None), ("step-1", "open('out/step-1/DONE', 'w').close()", "DONE")],
)
def test_a_rename_or_a_marker_commits_before_the_next_save(task, folder, end_of_save, marker):
    source = WAITS_FOR_ITS_COMMIT.format(folder=folder, end_of_save=end_of_save, seconds=30)
    task.source(source, checkpoint_glob="out/step-*", checkpoint_marker=marker)

    assert task.newest()["weights"] == "1"


def test_a_quiet_period_commits_nothing(task):
    task.source(WAITS_FOR_ITS_COMMIT.format(folder="step-1", end_of_save="", seconds=2), checkpoint_glob="out/step-*")

    assert task.newest() is None


def test_a_failed_save_that_the_script_clears_away_is_not_committed(task):
    assert saver(task, "--end clear-away --end-at 3")
    assert task.newest() == files_of(2, 1)


def test_a_file_overwritten_in_place_is_committed_only_at_the_end(task):
    assert saver(task, "--save in-place --end-at 3", checkpoint_glob="out/step-last.pt")
    assert task.newest() is None

    assert saver(task, "--save in-place", checkpoint_glob="out/step-last.pt") is None
    assert task.newest() == {"step-last.pt": "4"}


def test_several_matches_are_kept_as_one_save(task):
    source = "for name in 'model.pt', 'optimizer.pt': open(name, 'w').write(name)"

    assert task.source(source, checkpoint_glob="*.pt") is None
    assert task.newest() == {"model.pt": "model.pt", "optimizer.pt": "optimizer.pt"}


POINTS_TO_ITS_SAVE = """
import os, pathlib, sys, time
out, step = pathlib.Path("out"), 0
if "--resume" in sys.argv:
    step = int((out / (out / "latest").read_text() / "state").read_text())
    print("resumed from", step)
while step < 3:
    step += 1
    (out / f"global_step_{step}").mkdir(parents=True)
    if step == 3 and "--resume" not in sys.argv:
        (out / "global_step_3/state").write_text("half")
        os._exit(1)
    (out / f"global_step_{step}/state").write_text(str(step))
    (out / "latest").write_text(f"global_step_{step}")
    while len(list(pathlib.Path(os.environ["XTRAIN_RUN_URI"]).glob("attempts/*/checkpoints/*"))) < step < 3:
        time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("pattern", "marker"), [("out/*", None), slow("out/global_step_*", None), slow("out", "latest")]
)
def test_a_pointer_file_comes_back_with_the_save_that_it_names(task, capfd, pattern, marker):
    arguments = {"checkpoint_glob": pattern, "checkpoint_marker": marker, "resume_args": ["--resume"]}
    assert task.source(POINTS_TO_ITS_SAVE, **arguments)
    task.lose_the_nodes()

    assert task.source(POINTS_TO_ITS_SAVE, **arguments) is None
    assert "resumed from 2" in capfd.readouterr().out


def test_a_pattern_that_matches_nothing_fails_and_names_what_was_written(task):
    (task.code / "out/ckpt-7").mkdir(parents=True)
    (task.code / "out/ckpt-7/weights").write_text("from the user's own machine")

    failure = saver(task, "--steps 1", checkpoint_glob="out/ckpt-*")

    assert failure.permanent
    assert "matched nothing. It wrote out/model.txt, out/step-1/rank-0, out/step-1/nested/more-0." in failure.message
    assert task.newest()["out/step-1/rank-0"] == "1"


def test_what_a_script_leaves_is_kept_without_its_code_and_checkpoints(task):
    assert saver(task, "", TWO_NODES) is None

    assert texts_in(task.artifacts()) == {"out/model.txt": "trained for 4 steps"}


def test_artifacts_can_be_turned_off(task):
    assert saver(task, "", keep_artifacts=False) is None

    assert "artifacts" not in task.result
    assert not task.run.store.files("attempts/1/artifacts")


def test_a_script_that_saves_nothing_is_warned(task):
    assert task.source("open('train.log', 'w').write('1')") is None
    assert "no checkpoint was committed" in task.log
    assert "train.log, kept as artifacts" in task.log


def test_a_script_that_ignores_its_checkpoint_is_stopped_at_its_first_save(task):
    saver(task, "--end-at 4")

    failure = saver(task, "--steps 2", resume_args=["--print", "RANK"])

    assert failure.permanent
    assert "without reading any restored file" in failure.message
    assert task.kept[-1].step == 3


def test_another_runs_checkpoint_is_put_back_for_a_warm_start(task, capfd):
    saver(task, "--steps 2")
    checkpoint = task.run.uri_of(task.run.journal.read().kept()[-1].path)
    task.run = new_run(task.folder / "next")

    assert saver(task, "--steps 3", resume_from_checkpoint=checkpoint) is None
    assert "/out/step-2 with 2 files" in capfd.readouterr().out


@pytest.mark.parametrize("number", [2, 3])
def test_a_stored_run_resumes(task, capfd, number):
    task.run = new_run(shutil.copytree(FIXTURES / f"format-{number}-script", task.folder / "stored"))
    assert task.newest() == files_of(2, 2)

    assert saver(task, "", TWO_NODES) is None
    assert "/out/step-2 with 4 files" in capfd.readouterr().out
    assert task.newest() == files_of(4, 2)


DESCRIBES_ITSELF = """
import json, os, signal, sys
import helper
signal.signal(signal.SIGTERM, print)
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE".split()
seen = [__name__, sys.argv[2:], open("data.txt").read(), [int(os.environ[name]) for name in names]]
json.dump(seen, open(f"{sys.argv[1]}/{os.environ['RANK']}.json", "w"))
"""


@pytest.mark.parametrize("script", ["train.py", "-m train"])
def test_a_script_runs_as_main_beside_its_files_with_torchruns_variables(task, script):
    for name, text in {"train.py": DESCRIBES_ITSELF, "helper.py": "", "data.txt": "rows"}.items():
        (task.code / name).write_text(text)
    words = ["$HOME; touch x", "two words", "", "{lr}"]

    assert task.attempt([0, 0, 1], script=script, args=[task.folder, *words]) is None
    assert json.loads((task.folder / "1.json").read_text()) == ["__main__", words, "rows", [1, 3, 1, 2, 0, 2]]
    assert json.loads((task.folder / "2.json").read_text())[-1] == [2, 3, 0, 1, 1, 2]


def test_a_failure_shows_the_scripts_own_words(task):
    failure = saver(task, "--stpes 3")
    assert failure.message == "the script exited with code 2: saver.py: error: unrecognized arguments: --stpes 3"

    failure = task.source("import sys\ntry:\n    1 / 0\nexcept Exception:\n    sys.exit(1)")
    assert (failure.rank, failure.message) == (0, "ZeroDivisionError: division by zero")

    failure = task.source("def train():\n    raise MemoryError('too big')\ntrain()")
    assert (failure.cause, failure.message) == ("out_of_memory", "MemoryError: too big")
    assert "runpy" not in failure.detail


REPORTS = """
import pathlib, tempfile
import ray.train
start = 0
checkpoint = ray.train.get_checkpoint()
if checkpoint:
    with checkpoint.as_directory() as folder:
        start = int(pathlib.Path(folder, "rank-0").read_text())
for step in range(start + 1, 5):
    assert step != 3 or start
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, f"rank-{ray.train.get_context().get_world_rank()}").write_text(str(step))
        ray.train.report({"step": step}, ray.train.Checkpoint.from_directory(folder))
"""


def test_ray_train_report_works_in_a_script(task):
    assert task.source(REPORTS, TWO_NODES).message == "AssertionError"
    assert task.source(REPORTS, TWO_NODES) is None

    assert task.newest() == {"rank-0": "4", "rank-1": "4"}
    assert [row["step"] for row in read_metrics(task.run.uri)] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_script_that_reports_gets_its_own_ranks_file_through_resume_args(task, capfd):
    source = """
import os, pathlib, sys, ray.train
rank = os.environ["RANK"]
if sys.argv[1:]:
    print(f"rank {rank} reads {pathlib.Path(sys.argv[1], 'state').read_text()}")
os.makedirs("save", exist_ok=True)
pathlib.Path("save/state").write_text(rank)
ray.train.report({}, ray.train.Checkpoint.from_directory("save"))
assert sys.argv[1:]
"""
    assert task.source(source, TWO_NODES, resume_args=["{checkpoint}"])
    assert task.source(source, TWO_NODES, resume_args=["{checkpoint}"]) is None
    assert "rank 1 reads 1" in capfd.readouterr().out


LOOPS = """
import os, torch
from airflow_provider_xtrain.loop import Loop
torch.distributed.init_process_group("gloo")
loop = Loop({"model": torch.nn.Linear(1, 1)}, every_steps=2)
for _ in loop.epochs(1):
    for _ in loop.batches(torch.utils.data.DataLoader(range(6 * torch.distributed.get_world_size()))):
        assert loop.step < 4 or os.environ["XTRAIN_START"] == "resume"
        loop.log(loss=1.0)
"""


@pytest.mark.parametrize("nodes", [ONE_RANK, slow(TWO_NODES)])
def test_loop_works_in_a_script(task, nodes):
    assert task.source(LOOPS, nodes).message == "AssertionError"
    assert task.source(LOOPS, nodes) is None

    assert "verified the checkpoint of step 2" in task.log or "verified the checkpoint of step 4" in task.log
    assert [row["step"] for row in read_metrics(task.run.uri)] == [1, 2, 3, 4, 5, 6]


SAVES_WHEN_SIGNALLED = """
import os, pathlib, signal, sys
def save(step, text):
    os.makedirs(f"out/step-{step}")
    pathlib.Path(f"out/step-{step}/weights").write_text(text)
signal.signal(signal.SIGTERM, lambda *_: (save(2, "whole"), sys.exit(0)))
save(1, "half")
signal.raise_signal(signal.SIGTERM)
"""


def test_a_save_that_a_signal_cut_short_is_not_committed_because_the_handler_saves_again(task):
    assert task.source(SAVES_WHEN_SIGNALLED, checkpoint_glob="out/step-*").cause == "crashed"
    assert task.newest() is None


OVERWRITES_AFTER_ANOTHER_SAVE = """
import os, pathlib, time
pathlib.Path("last.pt").write_text("whole")
time.sleep(1.2)
pathlib.Path("best.tmp").write_text("whole")
time.sleep(0.05)
pathlib.Path("last.pt").write_text("half")
os.link("best.tmp", "best.pt")  # only now, as if no poll had fallen between the two saves
os._exit(1)
"""


def test_a_file_that_is_being_overwritten_is_not_committed_because_another_match_is_newer_than_its_name(task):
    task.source(OVERWRITES_AFTER_ANOTHER_SAVE, checkpoint_glob="*.pt")

    assert task.newest() != {"last.pt": "half"}


SAVES_ON_A_THREAD = """
import pickle, threading, time
class Model: pass
def save():
    with open("step-1.pt", "wb") as file:
        time.sleep(0.5)
        pickle.dump(Model(), file, protocol=0)
threading.Thread(target=save).start()
"""


@pytest.mark.parametrize("script", ["train.py", slow("-m train")])
def test_a_thread_can_pickle_the_scripts_classes_after_its_last_line(task, script):
    (task.code / "train.py").write_text(SAVES_ON_A_THREAD)

    assert task.attempt(script=script, checkpoint_glob="step-*") is None
    assert "Model" in task.newest()["step-1.pt"]


HOLDS_THE_GIL = """
import ctypes, os, pathlib, sys
pathlib.Path("pid").write_text(str(os.getpid()))
os.symlink(os.path.abspath("pid"), sys.argv[1])
ctypes.PyDLL(None).sleep(60)
"""
WORKER = """
import pathlib, sys
from tests.local.test_scripts import HOLDS_THE_GIL
from tests.support.scripts import Task
Task(pathlib.Path(sys.argv[1])).source(HOLDS_THE_GIL, args=[sys.argv[1] + "/pid"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a process with its parent")
def test_a_script_that_is_stuck_in_native_code_ends_with_its_worker(tmp_path):
    variables = {"PYTHONPATH": str(ROOT), "XTRAIN_CODE_DIR": str(tmp_path / "code")}
    with subprocess.Popen([sys.executable, "-c", WORKER, tmp_path], env=os.environ | variables) as worker:
        while not (tmp_path / "pid").exists() and worker.poll() is None:
            time.sleep(0.05)
        script = os.pidfd_open(int((tmp_path / "pid").read_text()))
        time.sleep(0.5)
        worker.kill()

    assert multiprocessing.connection.wait([script], 10)  # select() cannot take a descriptor above 1023
    os.close(script)


PRINTS_AND_RAISES = """
import torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
for step in range(3):
    optimizer.step()
    print(f"loss {step}")
raise RuntimeError("the data ran out")
"""


def test_what_a_script_logged_just_before_it_raised_is_in_the_history(task):
    failure = task.source(PRINTS_AND_RAISES, metric_patterns={"loss": r"loss (\S+)"})

    assert "the data ran out" in failure.message
    assert [line["metrics"]["loss"] for line in read_lines(task.run) if "metrics" in line] == [0, 1, 2]
