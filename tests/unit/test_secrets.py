"""`secret_env`, with a fake Jobs API. tests/e2e/test_scripts.py follows a secret through real Airflow and Ray."""

import io
import json
import pickle
from functools import partial

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_xtrain import XTrainOperator
from airflow_provider_xtrain.run import masking
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.errors import InputError, XTrainError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.leases.heartbeat import write_heartbeat
from airflow_provider_xtrain.run.leases.secrets import PAD_VARIABLE, read_secrets, split
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.values import plain_metrics
from airflow_provider_xtrain.runtime.worker.failure import WorkerFailedError
from tests.unit.test_operator import Instance, defer, finish

SECRET = "hf_first-$HOME-ü"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    def define(password=SECRET):
        connection = {"conn_type": "generic", "login": "robot", "password": password, "extra": {"key": "k-123"}}
        monkeypatch.setenv("AIRFLOW_CONN_HUB", json.dumps(connection))

    monkeypatch.setattr(masking, "_masked", [])
    define()
    return define


def run_of(job):
    return Run(job["metadata"]["xtrain_run_uri"], Access())


def values_in(job, attempt, monkeypatch):
    monkeypatch.setenv(PAD_VARIABLE, job["runtime_env"]["env_vars"][PAD_VARIABLE])
    return read_secrets(run_of(job).store, attempt)


def stored(folder):
    return [path.relative_to(folder).parts[-3] for path in folder.rglob("secrets/*")]


def test_only_the_jobs_record_and_the_storage_together_give_the_values(ray, operator, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TRACKER", "from-a-variable")
    sources = {
        "TOKEN": "hub",
        "NAME": {"conn_id": "hub", "field": "login"},
        "KEY": {"conn_id": "hub", "field": "extra.key"},
        "TRACKER": {"variable": "tracker"},
    }
    task = operator(secret_env=sources)
    ti = Instance()
    deferred = defer(task, ti)
    (job,) = ray.jobs.values()

    values = values_in(job, 1, monkeypatch)
    assert values == {"TOKEN": SECRET, "NAME": "robot", "KEY": "k-123", "TRACKER": "from-a-variable"}
    files = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    everything = json.dumps([job, deferred.trigger.serialize(), ti.pushed, files])
    assert not [value for value in ("hf_first", "robot", "k-123", "from-a-variable") if value in everything]


def test_a_rotated_secret_leaves_a_live_job_alone_and_reaches_the_next(ray, operator, hub, tmp_path, monkeypatch):
    task = partial(operator, secret_env={"TOKEN": "hub"})
    defer(task(), Instance(max_tries=2))
    hub("hf_second")
    defer(task(), Instance(try_number=2, max_tries=2))
    (first,) = ray.jobs.values()
    assert values_in(first, 1, monkeypatch) == {"TOKEN": SECRET}

    write_heartbeat(run_of(first).store, 1, 0, 0)
    ray.jobs.clear()  # the cluster is lost, so the job deletes nothing
    defer(task(), Instance(try_number=3, max_tries=2))
    (second,) = ray.jobs.values()
    assert values_in(second, 2, monkeypatch) == {"TOKEN": "hf_second"}
    assert stored(tmp_path) == ["2"]

    record_outcome(run_of(second), 2, Outcome("stopped", "by hand"))
    assert stored(tmp_path) == []


def test_the_next_try_deletes_what_a_finished_job_could_not(ray, operator, tmp_path):
    defer(operator(secret_env={"TOKEN": "hub"}), Instance(max_tries=1))
    finish(*ray.jobs.values())
    assert stored(tmp_path) == ["1"]

    operator(secret_env={"TOKEN": "hub"}).execute({"ti": Instance(try_number=2, max_tries=1)})
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("hf_pasted-by-mistake", XTrainError, "never the secret itself"),
        ({"variable": "hf_pasted"}, XTrainError, "Variable that secret_env"),
        ({"conn_id": "hub", "field": "pasword"}, AirflowFailException, "Did you mean 'password'"),
    ],
)
def test_a_secret_that_is_not_found_starts_no_job(ray, operator, source, kind, message):
    with pytest.raises(kind, match=message) as raised:
        operator(secret_env={"TOKEN": source}).execute({"ti": Instance()})

    assert "hf_pasted" not in str(raised.value)
    assert not ray.jobs


@pytest.mark.parametrize("given", ["hf_pasted", {"hf_pasted!": "hub"}, {"TOKEN": {"value": "hf_pasted"}}])
def test_a_refusal_does_not_repeat_what_may_be_the_secret(given):
    with pytest.raises(InputError, match="secret_env") as raised:
        XTrainOperator(task_id="train", entrypoint="a:b", secret_env=given)

    assert "hf_pasted" not in str(raised.value)


@pytest.mark.parametrize(("value", "message"), [("a\0b", "NUL"), ("x" * 40_000, "32 KiB")], ids=["nul", "large"])
def test_a_value_that_no_variable_can_hold_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        split({"TOKEN": value})


class Pieces(io.BufferedIOBase):
    def __init__(self, data, size):
        self._pieces = (data[at : at + size] for at in range(0, len(data), size))

    def read1(self, _):
        return next(self._pieces, b"")


@pytest.mark.parametrize("size", range(1, 12))
def test_a_secret_is_masked_wherever_the_output_is_cut(size):
    masking.start_masking(["abcab", "line one\nline two", SECRET])
    printed = f"abcab ababcab (pid=1) line one\n(pid=1) line two {json.dumps(SECRET)} abc".encode()

    assert b"".join(masking.masked_pieces(Pieces(printed, size))) == b'*** ab*** (pid=1) ***\n(pid=1) *** "***" abc'


def test_a_secret_that_is_a_common_word_renames_no_metric():
    masking.start_masking(["train", SECRET])

    reported = {"train_loss": 1, "train/f1": 1, "phase": "training", "token": "train", SECRET: 1}
    assert plain_metrics(reported) == {"train_loss": 1, "train/f1": 1, "phase": "training", "token": "***", "***": 1}
    assert masking.mask("the token is train") == "the token is ***"


def test_a_secret_is_masked_in_metrics_and_in_errors():
    masking.start_masking([SECRET])

    assert plain_metrics({"url": [f"https://{SECRET}@hub"]}) == {"url": ["https://***@hub"]}
    assert Outcome.of(PermissionError(f"{SECRET} was refused")).message == "PermissionError: *** was refused"


def test_a_job_that_prints_its_variables_does_not_put_the_pad_in_its_stored_log(ray, operator, monkeypatch):
    defer(operator(secret_env={"TOKEN": "hub"}), Instance())
    (job,) = ray.jobs.values()
    values_in(job, 1, monkeypatch)
    printed = f"{PAD_VARIABLE}={job['runtime_env']['env_vars'][PAD_VARIABLE]}\n".encode()

    assert b"".join(masking.masked_pieces(Pieces(printed, 100))) == f"{PAD_VARIABLE}=***\n".encode()


def test_an_exception_that_holds_a_secret_is_not_kept_for_a_trials_error_file():
    masking.start_masking([SECRET])
    error = ValueError(f"401 for https://hub/?token={SECRET}")

    kept = WorkerFailedError.wrap(Outcome.of(error).headline(), error)

    assert SECRET.encode() not in pickle.dumps([kept, kept.unwrap()])
    assert "401 for https://hub/?token=***" in str(kept.unwrap())
    assert type(WorkerFailedError.wrap("", ValueError("harmless")).unwrap()) is ValueError
