"""Scripts in real processes, with the real journal and coordinator, and threads in place of Ray's workers."""

import json
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_xtrain.results import download_checkpoint, read_metrics
from airflow_provider_xtrain.run.arguments import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.runtime.common.scratch import Scratch
from airflow_provider_xtrain.runtime.coordinator.messages import RankInfo
from airflow_provider_xtrain.runtime.script.matches import Matches
from airflow_provider_xtrain.runtime.script.process import ScriptProcess
from airflow_provider_xtrain.runtime.script.rank import run_script, torchrun_variables
from airflow_provider_xtrain.runtime.worker.session import WorkerSession
from tests.support.docs import ROOT
from tests.support.runs import Job, new_run
from tests.support.trainings import CODE

TWO_NODES, ONE_NODE, ONE_RANK = [0, 1], [0, 0], [0]


class Task:
    def __init__(self, folder):
        self.folder, self.run, self.code = folder, new_run(folder / "run"), folder / "code"
        self.code.mkdir()
        shutil.copy(CODE / "scripts/saver.py", self.code)

    def attempt(self, nodes=ONE_RANK, **arguments):
        """`nodes` has each rank's node. Returns rank 0's failure, or another rank's, or None."""
        job, group = Job(self.run, spec_of(check_arguments(with_defaults(arguments)))), uuid.uuid4().hex

        def work(rank):
            node = nodes[rank]
            session = WorkerSession(job.context, RankInfo("", group, rank, len(nodes)), f"node-{node}")
            session._job_scratch = Scratch(f"attempt-{job.attempt}", self.folder / f"node-{node}")
            session._scratch = Scratch(group, session.job_scratch / "workers")
            try:
                session.begin()
                process = ScriptProcess(session, torchrun_variables(session, "127.0.0.1"))
                return run_script(session, process.run, process.kill)
            except BaseException as error:
                return session.fail(error)
            finally:
                session.close()

        with ThreadPoolExecutor(len(nodes)) as pool:
            failures = list(pool.map(work, range(len(nodes))))
        self.log = job.log()
        return next(filter(None, failures), None)

    def saver(self, options, nodes=ONE_RANK, **arguments):
        given = {"checkpoint_glob": "out/step-*", "resume_args": ["--resume", "{checkpoint}"], **arguments}
        return self.attempt(
            nodes, script="saver.py", args=["--trace", self.folder / "trace", *options.split()], **given
        )

    def source(self, text, nodes=ONE_RANK, **arguments):
        (self.code / "train.py").write_text(text)
        return self.attempt(nodes, script="train.py", **arguments)

    def newest(self):
        """Its files' contents, by name."""
        if not (kept := self.run.journal.read().kept()):
            return None
        folder = download_checkpoint(self.run.uri_of(kept[-1].path), self.folder / uuid.uuid4().hex)
        return {str(one.relative_to(folder)): one.read_text() for one in folder.rglob("[!.]*") if one.is_file()}


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_CODE_DIR", str(tmp_path / "code"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Task(tmp_path)


def files_of(step, ranks):
    return {name: str(step) for rank in range(ranks) for name in (f"rank-{rank}", f"nested/more-{rank}")}


@pytest.mark.parametrize(
    ("options", "nodes", "writers"),
    [
        ("", TWO_NODES, 2),
        ("--delete after", ONE_NODE, 2),
        ("--delete before", TWO_NODES, 2),
        ("--delete before --writers first", TWO_NODES, 1),
        ("--delete each-file", TWO_NODES, 2),
        ("--delete rm", ONE_RANK, 1),
        ("--save rename --delete after", TWO_NODES, 2),
        ("--save rename --writers first", TWO_NODES, 1),
        ("--end raise", ONE_RANK, 1),
        ("--end sigterm", ONE_RANK, 1),
    ],
)
def test_a_script_that_ends_during_a_save_resumes_from_the_save_before(task, capfd, options, nodes, writers):
    failure = task.saver(f"--end-at 3 {options}", nodes)

    assert failure.cause == ("user_error" if "raise" in options else "crashed")
    assert task.newest() == files_of(2, writers)

    assert task.saver(f"--end-at 3 {options}", nodes) is None
    assert task.newest() == files_of(4, writers)
    assert [one.step for one in task.run.journal.read().kept()][-1] == 4
    output = capfd.readouterr().out
    for rank in range(len(nodes)):
        assert f"rank {rank} resumed from out/step-2 with {2 * writers} files" in output


@pytest.mark.parametrize(("save", "name"), [("file", "step-2.pt"), ("replace", "step-last.pt")])
def test_a_checkpoint_may_be_one_file(task, save, name):
    assert task.saver(f"--save {save} --end-at 3", TWO_NODES)
    assert task.newest() == {name: "2"}
    assert "in place" not in task.log

    assert task.saver(f"--save {save}", TWO_NODES) is None
    assert list(task.newest().values()) == ["4"]


def test_only_a_save_with_its_marker_is_committed(task):
    assert task.saver("--save marker --end-at 3", TWO_NODES, checkpoint_marker="DONE")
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
    assert task.saver("--end clear-away --end-at 3")
    assert task.newest() == files_of(2, 1)


def test_a_file_overwritten_in_place_is_committed_only_at_the_end_and_the_log_names_the_fix(task):
    assert task.saver("--save in-place --end-at 3", checkpoint_glob="out/step-last.pt")
    assert task.newest() is None
    assert "os.replace('out/step-last.pt.tmp', 'out/step-last.pt')" in task.log

    assert task.saver("--save in-place", checkpoint_glob="out/step-last.pt") is None
    assert task.newest() == {"step-last.pt": "4"}


@pytest.mark.parametrize("names", [("model-5.pt", "optimizer-5.pt"), ("step5_rank0.pt",)])
def test_matches_that_are_parts_of_one_save_are_refused(task, names):
    failure = task.source(f"for name in {names}: open(name, 'w').write('1')", checkpoint_glob="*.pt")

    assert failure.permanent
    assert "write all of a save's files to one folder" in failure.message


def test_a_pattern_that_matches_nothing_fails_and_names_what_was_written(task):
    (task.code / "out/ckpt-7").mkdir(parents=True)
    (task.code / "out/ckpt-7/weights").write_text("from the user's own machine")

    failure = task.saver("--steps 1", checkpoint_glob="out/ckpt-*")

    assert failure.permanent
    assert "matched nothing. It wrote out/model.txt, out/step-1/rank-0, out/step-1/nested/more-0." in failure.message
    assert task.newest() is None


def test_what_a_script_leaves_is_named_or_kept_without_its_code_and_checkpoints(task):
    assert task.saver("", TWO_NODES) is None
    assert "left out/model.txt. To keep these" in task.log

    assert task.saver("--steps 5", TWO_NODES, keep_artifacts=True) is None
    assert list(task.run.store.files("attempts/2/artifacts")) == ["out/model.txt"]


def test_a_script_without_a_pattern_is_warned_that_nothing_is_kept(task):
    assert task.source("open('model.pt', 'w').write('1')") is None
    assert "no checkpoint was committed" in task.log
    assert "model.pt, which will be deleted. Set checkpoint_glob" in task.log


def test_a_script_that_ignores_its_checkpoint_is_told_so(task):
    task.saver("--end-at 4")
    task.saver("--steps 2", resume_args=[])

    assert "STARTED OVER" in task.log


def test_another_runs_checkpoint_is_put_back_for_a_warm_start(task, capfd):
    task.saver("--steps 2")
    checkpoint = task.run.uri_of(task.run.journal.read().kept()[-1].path)
    task.run = new_run(task.folder / "next")

    assert task.saver("--steps 3", resume_from_checkpoint=checkpoint) is None
    assert "resumed from out/step-2" in capfd.readouterr().out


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
    failure = task.saver("--stpes 3")
    assert failure.message == "the script exited with code 2"
    assert "unrecognized arguments: --stpes" in failure.detail

    failure = task.source("def train():\n    raise MemoryError('too big')\ntrain()")
    assert (failure.cause, failure.message) == ("out_of_memory", "MemoryError: too big")
    assert "runpy" not in failure.detail


REPORTS = """
import pathlib, tempfile
import ray.train
start = 0
if checkpoint := ray.train.get_checkpoint():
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


LOOPS = """
import os, torch
from airflow_provider_xtrain.loop import Loop
torch.distributed.init_process_group("gloo")
loop = Loop({"model": torch.nn.Linear(1, 1)}, every_steps=2)
for _ in loop.epochs(1):
    for _ in loop.batches(torch.utils.data.DataLoader(range(12))):
        assert loop.step < 4 or os.environ["XTRAIN_START"] == "resume"
        loop.log(loss=1.0)
"""


def test_loop_works_in_a_script(task):
    assert task.source(LOOPS, TWO_NODES).message == "AssertionError"
    assert task.source(LOOPS, TWO_NODES) is None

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


def test_a_file_that_is_overwritten_just_after_it_was_chosen_is_not_committed(task, monkeypatch):
    take = Matches.take

    def overwrite_and_take(matches, path):
        time.sleep(0.05)
        (matches.folder / path).write_text("half")
        return take(matches, path)

    monkeypatch.setattr(Matches, "take", overwrite_and_take)
    source = "import os\nfor name in 'a.pt', 'b.pt': print('whole', file=open(name, 'w'))\nos._exit(1)"
    task.source(source, checkpoint_glob="*.pt")

    assert task.newest() is None
    assert "a.pt changed after its save seemed to be over" in task.log


SAVES_ON_A_THREAD = """
import pickle, threading, time
class Model: pass
def save():
    with open("step-1.pt", "wb") as file:
        time.sleep(0.5)
        pickle.dump(Model(), file, protocol=0)
threading.Thread(target=save).start()
"""


@pytest.mark.parametrize("script", ["train.py", "-m train"])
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
from tests.local.test_scripts import HOLDS_THE_GIL, Task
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
