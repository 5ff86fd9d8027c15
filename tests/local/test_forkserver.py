"""The launcher and the fork server as real processes, with a script in place of Ray's worker."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.runtime.forkserver import job
from tests.support.docs import ROOT
from tests.support.waiting import wait_for

WORKER = """
import json, os, random, sys
import library
about = {
    "pid": os.getpid(), "imported_in": library.PID, "cold": os.environ.get("XTRAIN_COLD_START"), "argv": sys.argv[1:],
    "cwd": os.getcwd(), "path": sys.path, "variables": dict(os.environ), "random": random.random(), "name": __name__,
}
print(json.dumps(about), flush=True)
exec(sys.stdin.readline())
"""


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.job = socket.create_server(("127.0.0.1", 0))
        self.port = self.job.getsockname()[1]
        self.launchers = []
        self.library = folder / "libraries/library.py"
        self.library.parent.mkdir()
        self.preload("")
        (folder / "default_worker.py").write_text(WORKER)
        temporary = folder / ("long" * 30)
        temporary.mkdir()
        self.variables = {**os.environ, "TMPDIR": str(temporary), "PYTHONPATH": f"{ROOT}:{self.library.parent}"}

    def preload(self, code):
        self.library.write_text(f"import os, random\nPID = os.getpid()\n{code}")

    def start(self, *arguments, name="fork-a", modules="library", cwd=None, forked=True, **variables):
        launcher = ["-m", f"{job.__package__}.launcher", name, "127.0.0.1", str(self.port), modules] if forked else []
        process = subprocess.Popen(
            [sys.executable, *launcher, str(self.folder / "default_worker.py"), *arguments],
            env=self.variables | variables,
            cwd=cwd or self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.launchers.append(process)
        return process, json.loads(process.stdout.readline())

    def ask(self, process, code):
        print(code, file=process.stdin, flush=True)
        return process


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    with node.job:
        yield node
    for process in node.launchers:
        process.kill()
        process.wait()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_forked_worker_sees_what_a_new_python_would(node, tmp_path):
    cwd = tmp_path / "elsewhere"
    cwd.mkdir()
    first = node.start()[1]
    forked, cold = (node.start("a b", "$HOME", cwd=cwd, forked=how, AWS_SESSION_TOKEN="x")[1] for how in (True, False))

    assert forked["imported_in"] == first["imported_in"] != first["pid"]
    assert forked["random"] != first["random"]
    for name in ("cold", "argv", "cwd", "path", "variables", "name"):
        assert forked[name] == cold[name]


def test_numpy_draws_other_numbers_in_each_worker_also_with_several_threads(node):
    code = "import numpy; print(numpy.random.rand(), (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0])"
    started = [node.start(modules="library,numpy.random", OMP_NUM_THREADS="2") for _ in range(2)]
    lines = [node.ask(process, code).stdout.readline().split() for process, _ in started]

    assert [about["cold"] for _, about in started] == [None, None]
    assert lines[0][0] != lines[1][0]
    assert lines[0][1] == lines[1][1] == "300.0"


@pytest.mark.parametrize(
    ("code", "expected"),
    [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", -9), ("os.kill(os.getpid(), 15)", -15)],
)
def test_the_launcher_ends_as_its_worker_does(node, code, expected):
    assert node.ask(node.start()[0], code).wait() == expected


FORKS_A_SCRIPT = f"""
from {job.__package__}.scripts import fork_script
script = fork_script("train.py", "runner", os.getcwd(), os.environ, [0, 1, 2])
print(script.wait(), flush=True)
"""


@pytest.mark.parametrize(("ending", "expected"), [("sys.exit(7)", 7), ("os.kill(os.getppid(), 9); time.sleep(60)", -9)])
def test_a_worker_has_its_script_forked_and_learns_how_it_ends(node, ending, expected):
    (node.folder / "train.py").write_text("import torch")
    (node.folder / "runner.py").write_text(f"import library, os, sys, time; print(library.PID); {ending}")
    process, about = node.start()

    node.ask(process, f"exec({FORKS_A_SCRIPT!r})")

    assert int(process.stdout.readline()) == about["imported_in"]
    assert int(process.stdout.readline()) == expected


def test_a_worker_runs_its_exit_handlers(node):
    assert node.ask(node.start()[0], "import atexit; atexit.register(print, 'bye')").stdout.readline() == "bye\n"


def test_a_signal_to_the_launcher_reaches_the_worker(node):
    process, _ = node.start()
    node.ask(process, "import signal; signal.signal(15, lambda *_: sys.exit(3)); print(flush=True); input()")
    process.stdout.readline()
    process.terminate()
    assert process.wait() == 3


@pytest.mark.parametrize("victim", ["launcher", "monitor"])
def test_a_worker_dies_with_its_launcher_or_monitor(node, victim):
    process, about = node.start()
    os.kill(process.pid if victim == "launcher" else psutil.Process(about["pid"]).ppid(), signal.SIGKILL)

    assert process.wait() == -signal.SIGKILL
    wait_for(lambda: is_gone(about["pid"]))


def test_the_server_and_its_private_folder_go_with_the_job_and_a_detached_worker_stays(node):
    process, about = node.start()
    (folder,) = node.folder.glob("long*/xtrain-*/fork-*")
    assert folder.stat().st_mode & 0o777 == 0o700
    node.job.close()

    wait_for(lambda: is_gone(about["imported_in"]))
    assert not folder.exists()
    assert node.ask(process, "sys.exit(5)").wait() == 5
    assert "cannot reach the job" in node.start()[1]["cold"]


def test_a_server_that_died_is_replaced(node):
    server = node.start()[1]["imported_in"]
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: is_gone(server))

    about = node.start()[1]
    assert about["imported_in"] not in (server, about["pid"])


def test_each_job_and_each_node_has_a_server_of_its_own(node):
    started = [node.start("--node-id=1"), node.start("--node-id=2"), node.start("--node-id=1", name="fork-b")]
    assert len({about["imported_in"] for _, about in started}) == 3


def test_a_worker_with_other_variables_starts_cold_and_its_reason_shows_no_value(node):
    node.start()
    about = node.start(PYTORCH_CUDA_ALLOC_CONF="secret")[1]

    assert about["imported_in"] == about["pid"]
    assert about["cold"] == "it has other values of PYTORCH_CUDA_ALLOC_CONF than the job"


IN_SERVER = "import sys\nif sys.argv[0].endswith('server.py'): "


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=(99,), daemon=True).start()", "threads"),
        (
            "import sys, types; is_on = types.SimpleNamespace(is_initialized=lambda: True)\n"
            "sys.modules['torch'] = types.SimpleNamespace(cuda=is_on)",
            "initialised CUDA",
        ),
        (  # as Ray before 2.61 behaves once it has drawn an id
            "import ray, types; same = ray.NodeID.from_random()\n"
            "ray.NodeID = types.SimpleNamespace(from_random=lambda: same)",
            "seeded Ray's random ids",
        ),
        (IN_SERVER + "raise OSError('no driver')", "importing library raised OSError('no driver')"),
        (IN_SERVER + "os._exit(1)", "the fork server has ended"),
    ],
)
def test_nothing_is_forked_after_an_unsafe_import(node, code, reason):
    node.preload(code)
    about = node.start()[1]

    assert about["imported_in"] == about["pid"]
    assert reason in about["cold"]


@pytest.mark.slow
def test_a_real_jobs_imports_allow_forks_that_draw_ids_of_their_own(node):
    modules = ",".join(["library", *job.modules_to_preload(Spec("a:b", sweep=Sweep()))])
    started = [node.start(modules=modules) for _ in range(2)]
    code = "import ray.tune; print(ray.NodeID.from_random().hex())"

    assert [about["cold"] for _, about in started] == [None, None]
    assert len({node.ask(process, code).stdout.readline() for process, _ in started}) == 2


def test_nothing_is_forked_once_a_library_has_imported_the_users_code(node, tmp_path):
    code_dir = tmp_path / "working_dir_files"
    code_dir.mkdir()
    (code_dir / "colorsys.py").touch()
    node.preload("import colorsys")

    about = node.start(PYTHONPATH=f"{code_dir}:{node.variables['PYTHONPATH']}")[1]
    assert about["cold"] == "a library imports colorsys, which is in code_dir"


@pytest.mark.parametrize("runtime_env", [{"py_executable": "py-spy record -- python"}, {"nsight": "default"}])
def test_a_job_with_a_python_command_of_its_own_keeps_it(runtime_env, capsys):
    assert job.fast_start_settings(Spec("train:main"), runtime_env, "127.0.0.1") == {}
    assert capsys.readouterr().out.count("without the fork server: runtime_env has") == 1


def test_the_switch_turns_it_off_without_a_word(monkeypatch, capsys):
    monkeypatch.setenv("XTRAIN_FAST_START", "0")
    assert job.fast_start_settings(Spec("train:main"), {}, "127.0.0.1") == {}
    assert capsys.readouterr().out == ""


def test_torch_is_preloaded_only_for_code_that_uses_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "with_it.py").write_text("import torch")
    (tmp_path / "without.py").write_text("import jax")

    def has_torch(entrypoint, **arguments):
        return "torch" in job.modules_to_preload(Spec(entrypoint, **arguments))

    assert has_torch("without:train")
    assert not has_torch("without:train", trainer="ray.train.v2.jax:JaxTrainer")
    assert has_torch("with_it:train", num_workers=None, sweep=Sweep())
    assert not has_torch("without:train", num_workers=None, sweep=Sweep())
