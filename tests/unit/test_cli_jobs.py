"""`run`, `stop` and `check`, against a Jobs API on loopback whose jobs do as each test says."""

import json
import os
import shlex
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.cli import main
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.chunks import Chunks
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Finished
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.runtime.coordinator.run_writer import RunWriter
from airflow_provider_xtrain.runtime.probe import nodes as probe
from tests.support.runs import Job, claim, new_run
from tests.support.runs import report as report_checkpoint

TOKEN = "the-secret-token"


class Dashboard(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.version, self.job = "2.61.0", finish
        self.requests, self.statuses, self.logs = [], {}, ""
        self.nodes = lambda uri: [{"node": "head", **probe.examine(uri)}]

    def answer(self, method, path, body):
        job_id = (path.split("/") + [""] * 3)[3]
        if path == "/api/version":
            return 200, {"ray_version": self.version}
        if path.startswith("/api/v0/nodes"):
            return 200, {"data": {"result": {"result": [{"state": "ALIVE", "resources_total": {"CPU": 4}}]}}}
        if path.startswith("/api/packages"):
            return 200, {}
        if path == "/api/jobs/":
            self.submit(json.loads(body))
            return 200, {}
        if job_id not in self.statuses:
            return 404, f"Job {job_id} does not exist"
        if method == "POST":
            self.statuses[job_id] = "STOPPED"
        return 200, {"status": self.statuses[job_id], "logs": self.logs}

    def submit(self, request):
        self.requests.append(request)
        _, _, _, module, *arguments = shlex.split(request["entrypoint"])
        if module == probe.__package__:
            self.logs = f"noise\n{probe.MARKER}{json.dumps(self.nodes(next(iter(arguments), None)))}\n"
            self.statuses[request["submission_id"]] = "SUCCEEDED"
        else:
            self.statuses[request["submission_id"]] = "RUNNING"
            self.job(Run(arguments[0], Access()), int(arguments[1]))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = self.headers.get("Authorization")
        if given == f"Bearer {TOKEN}":
            status, answer = self.server.answer(self.command, self.path, body)
        else:
            status, answer = 403 if given else 401, "no"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def handle(self):
        with suppress(ConnectionError):  # the command was interrupted before it had its answer
            super().handle()

    def log_message(self, *_):
        pass


def finish(run, attempt):
    Chunks(run.store, attempt, "log").append(b"[bold]training\n")
    result = {"checkpoint": None, "best_checkpoint": None, "metrics": {"loss": 0.5}}
    run.journal.append_as(attempt, lambda _: Finished(result))


def fail(run, attempt):
    RunWriter(run, attempt).write_commit(Checkpoint(f"attempts/{attempt}/checkpoints/1", {}, {}, step=1, index=1))
    record_outcome(run, attempt, Outcome("user_error", "ValueError: boom"))


@pytest.fixture
def ray(tmp_path, monkeypatch):
    with Dashboard() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("RAY_ADDRESS", server.address)
        monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
        monkeypatch.setenv("AIRFLOW__XTRAIN__STORAGE", str(tmp_path / "runs"))
        (tmp_path / "train.py").write_text("def main(config): ...")
        yield server
        server.shutdown()


@pytest.fixture
def xtrain(capsys):
    def call(*arguments, code=0):
        assert main(list(map(str, arguments))) == code, capsys.readouterr()
        out, err = capsys.readouterr()
        assert TOKEN not in out + err
        return json.loads(out) if "--json" in arguments else out + err

    return call


def test_running_again_resumes_and_then_returns_the_result(xtrain, ray, tmp_path):
    ray.job = fail
    assert "ValueError: boom" in xtrain("run", "train:main", code=1)
    ray.job = finish
    result = xtrain("run", "train:main", "--json")
    assert (result["run_uri"], result["attempt_count"]) == (str(tmp_path / "runs/train.main/gen-1"), 2)
    assert xtrain("run", "train:main", "--json") == result
    first, second = (request["runtime_env"]["working_dir"] for request in ray.requests)
    assert first == second, "the storage lies in code_dir, and must not be shipped"


def test_a_finished_run_never_answers_for_other_settings(xtrain, ray):
    assert "[bold]training" in xtrain("run", "train:main", "--set=lr=1")
    assert "--new" in xtrain("run", "train:main", "--set=lr=2", "--on-change=resume", code=2)
    assert xtrain("run", "train:main", "--set=lr=2", "--new", "--json")["run_uri"].endswith("gen-2")
    assert xtrain("run", "train:main", "--set=lr=3", "--on-change=restart", "--json")["run_uri"].endswith("gen-3")


def test_a_changed_config_resumes_only_where_it_may(xtrain, ray):
    ray.job = fail
    xtrain("run", "train:main", "--set=epochs=1", code=1)
    ray.job = finish
    assert "config.epochs was 1, is 2" in xtrain("run", "train:main", "--set=epochs=2", code=2)
    assert xtrain("run", "train:main", "--set=epochs=2", "--may-change=epochs", "--json")["attempt_count"] == 2


def test_a_sweep_file_is_claimed_as_a_sweep(xtrain, ray, tmp_path):
    (tmp_path / "tune.toml").write_text('entrypoint = "train:main"\nsearch_space.lr.grid = [1e-3, 1e-2]')
    spec = Run(xtrain("run", "tune.toml", "--json")["run_uri"], Access()).journal.read().spec
    assert (spec.num_workers, spec.sweep.search_space) == (None, {"lr": {"grid": [0.001, 0.01]}})


def test_ctrl_c_releases_the_lease_and_stops_the_job(xtrain, ray, tmp_path):
    run = new_run(tmp_path / "runs/train.main")
    ray.job = lambda *_: os.kill(os.getpid(), signal.SIGINT)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        xtrain("run", "train:main", code=130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(ray.statuses.values()) == ["STOPPED"]
    assert run.journal.read().attempt.outcome.cause == "stopped"
    assert json.loads(run.store.read("attempts/1/watchers/000001.json"))["released"]


def test_the_token_may_come_from_a_file(xtrain, ray, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "token is wrong" in xtrain("run", "train:main", code=2)
    assert not (tmp_path / "runs").exists()
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    assert xtrain("run", "train:main", "--token-file=token", "--json")["metrics"] == {"loss": 0.5}


def test_stop_goes_through_ray_when_it_knows_the_job(xtrain, ray, tmp_path, monkeypatch):
    run = new_run(tmp_path / "run")
    claim(run, cluster=ray.address)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    ray.statuses["job-1"] = "RUNNING"
    assert xtrain("stop", run.uri, "--json")["through"] == "ray"
    assert ray.statuses == {"job-1": "STOPPED"}
    assert "Nothing is running" in xtrain("stop", run.uri)


def test_stop_fences_the_job_when_its_cluster_does_not_answer(xtrain, tmp_path):
    run = new_run(tmp_path / "run")
    claim(run)
    assert xtrain("stop", run.uri, "--json")["through"] == "storage"
    assert not run.journal.read().is_live(1)


def failures(report):
    return {check["name"]: check["detail"] for check in report["checks"] if check["status"] == "failed"}


def test_check_passes_a_valid_set_up_and_leaves_no_files(xtrain, ray, tmp_path):
    report = xtrain("check", "--json")
    assert [check["name"] for check in report["checks"] if check["status"] == "ok"][-1] == "storage from the cluster"
    assert list((tmp_path / "runs").iterdir()) == []


@pytest.mark.parametrize(
    ("variable", "value", "name", "advice"),
    [
        ("RAY_ADDRESS", "127.0.0.1:9", "cluster", "Check the address"),
        ("RAY_AUTH_TOKEN", "", "token", "Put the cluster's token in RAY_AUTH_TOKEN"),
        ("RAY_AUTH_TOKEN", "wrong", "token", "The token is wrong"),
        ("AIRFLOW__XTRAIN__STORAGE", "train.py/runs", "storage from here", "must be writable"),
    ],
)
def test_check_names_the_one_thing_to_fix(xtrain, ray, monkeypatch, variable, value, name, advice):
    monkeypatch.setenv(variable, value)
    failed = failures(xtrain("check", "--json", code=1))
    assert list(failed) == [name]
    assert advice in failed[name]


def test_check_warns_of_an_untested_ray(xtrain, ray):
    ray.version = "2.70.0"
    (finding,) = [check for check in xtrain("check", "--json")["checks"] if check["name"] == "ray version"]
    assert (finding["status"], "Ray 2.58 to 2.61" in finding["detail"]) == ("warning", True)


def test_check_refuses_an_old_ray(xtrain, ray):
    ray.version = "2.9.3"
    assert "Upgrade the cluster" in xtrain("check", code=1)


def test_check_names_the_node_that_lacks_a_mount_or_a_package(xtrain, ray, tmp_path):
    def nodes(uri):
        worker = probe.examine(str(tmp_path / "another-disk"))
        worker["versions"]["pyarrow"] = None
        return [{"node": "head", **probe.examine(uri)}, {"node": "worker", **worker}]

    ray.nodes = nodes
    failed = failures(xtrain("check", "--json", code=1))
    assert failed["storage from the cluster"].startswith("On worker: It cannot see")
    assert "Install pyarrow" in failed["packages"]


def test_terminal_escapes_in_an_exception_are_escaped(xtrain, ray):
    ray.job = lambda run, attempt: record_outcome(run, attempt, Outcome("user_error", "\x1b]0;title\x07"))
    printed = xtrain("run", "train:main", code=1)
    assert ("\x1b" in printed, "\\x1b]0;title" in printed) == (False, True)


def test_the_log_shows_the_config_and_a_file_that_hides_a_standard_module(xtrain, ray, tmp_path):
    (tmp_path / "tokenize.py").touch()
    ray.job = lambda run, attempt: record_outcome(run, attempt, Outcome("crashed", "its driver ended"))
    printed = xtrain("run", "train:main", "--set=lr=3e-4", code=1)
    assert 'Config: {"lr": 0.0003}' in printed
    assert "Rename tokenize.py in code_dir" in printed.splitlines()[-1]


def test_the_jobs_own_process_can_be_placed(xtrain, ray):
    xtrain("run", "train:main", "--with=entrypoint_resources={CPU: 0.5, memory: 4e9, big_node: 1}")
    asked = {name: value for name, value in ray.requests[0].items() if name.startswith("entrypoint_")}
    assert asked == {
        "entrypoint_num_cpus": 0.5,
        "entrypoint_memory": 4 * 10**9,
        "entrypoint_resources": {"big_node": 1},
    }


def test_check_gives_the_lifecycle_rule_for_a_versioned_bucket(xtrain, ray, monkeypatch):
    monkeypatch.setattr("airflow_provider_xtrain.run.store.base.Store.keeps_old_versions", lambda _: True)
    finding = xtrain("check", "--json")["checks"][0]
    assert finding["status"] == "warning"
    assert json.loads(finding["detail"].partition("rule: ")[2])["NoncurrentVersionExpiration"] == {"NoncurrentDays": 1}


@pytest.mark.parametrize("command", ["verify", "download"])
def test_a_checkpoint_that_retention_drops_meanwhile_gives_way_to_the_newer(xtrain, tmp_path, monkeypatch, command):
    run = new_run(tmp_path / "run")
    job = Job(run, Spec("a:b", keep_checkpoints=1))
    steps, download = [2, 1], CheckpointRef.download

    def save_next():
        job.train(
            lambda session: [session.start_folder(), report_checkpoint(session, {"step": steps.pop()}, model="weights")]
        )

    def overtaken(ref, access, target, on_bytes=None):
        if on_bytes and steps:
            save_next()
        download(ref, access, target, on_bytes)

    save_next()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CheckpointRef, "download", overtaken)
    assert run.journal.read().kept()[0].step == 1
    answer = json.dumps(xtrain(command, run.uri, "--json"))
    assert run.journal.read().kept()[0].path in answer
    assert steps == []


@pytest.fixture
def enter_project(tmp_path, monkeypatch):
    def enter(name):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "train.py").write_text(f"print({name!r})")
        (tmp_path / name / "job.yaml").write_text("script: train.py")
        monkeypatch.chdir(tmp_path / name)

    return enter


@pytest.mark.parametrize("what", ["train.py", "train:main", "job.yaml"])
def test_two_projects_with_one_program_name_each_resume_their_own_run(xtrain, ray, enter_project, what):
    results = []
    ray.job = fail
    for project in "ab":
        enter_project(project)
        xtrain("run", what, code=1)
    ray.job = finish
    for project in "ab":
        enter_project(project)
        results.append(xtrain("run", what, "--json"))

    assert [result["attempt_count"] for result in results] == [2, 2]
    assert results[0]["run_uri"] != results[1]["run_uri"]
    assert xtrain("prune", os.environ["AIRFLOW__XTRAIN__STORAGE"], "--older-than=0s", "--json")["runs"] == []


def test_a_project_that_moved_is_told_how_to_go_on(xtrain, ray, enter_project):
    enter_project("before")
    result = xtrain("run", "train.py", "--json")
    enter_project("after")

    assert "--name train" in xtrain("run", "train.py")
    assert xtrain("run", "train.py", "--name=train", "--json") == result


def test_two_repositories_at_one_path_are_two_projects(xtrain, ray, enter_project):
    enter_project("app")
    subprocess.run(["git", "init", "--quiet"], check=True)
    uris = []
    for url in ("git@example.invalid:ml/a.git", "https://example.invalid/ml/b", "https://example.invalid/ml/a"):
        subprocess.run(["git", "config", "remote.origin.url", url], check=True)
        uris.append(xtrain("run", "train.py", "--json")["run_uri"])

    assert uris[0] == uris[2] != uris[1]


def test_a_run_that_names_no_project_resumes(xtrain, ray, tmp_path):
    run = new_run(tmp_path / "runs/train.main")
    fail(run, claim(run))
    result = xtrain("run", "train:main", "--json")

    assert (result["run_uri"], result["attempt_count"]) == (run.uri, 2)


@pytest.mark.parametrize(
    ("error", "is_explained"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/train.bin'", True),
        ("FileNotFoundError: ./data/train.bin not found.", True),
        ("No such file or directory: '/tmp/xtrain-0-scripts/1a2b/work/data/train.bin'", True),
        ("No such file: '/tmp/ray/s/runtime_resources/working_dir_files/_ray_pkg_1/data/train.bin'", True),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/mnt/data/train.bin'", False),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/train.csv'", False),
        ("ValueError: 'data/train.bin' is empty", False),
    ],
)
def test_a_missing_file_is_explained_by_the_rule_that_left_it_out(xtrain, ray, tmp_path, error, is_explained):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.bin").touch()
    (tmp_path / ".gitignore").write_text("# large\n\n*.log\ndata/*.bin\n")
    ray.job = lambda run, attempt: record_outcome(run, attempt, Outcome("user_error", error))
    printed = " ".join(xtrain("run", "train.py", code=1).split())

    assert ("data/train.bin was not shipped: the rule 'data/*.bin' in .gitignore" in printed) == is_explained
    assert ("inputs={'data/train.bin': URI}" in printed) == is_explained
