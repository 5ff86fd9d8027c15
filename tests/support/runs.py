"""Runs and ranks without a cluster: the real journal, coordinator and session, with threads for workers."""

import asyncio
import json
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from pathlib import Path

from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.journal.entries import Claim
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.journal import entry_key
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.values import encode
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.coordinator.coordinator import Coordinator
from airflow_provider_xtrain.runtime.coordinator.messages import RankInfo
from airflow_provider_xtrain.runtime.coordinator.progress import Progress
from airflow_provider_xtrain.runtime.coordinator.resume import Resume
from airflow_provider_xtrain.runtime.worker.context import AttemptContext
from airflow_provider_xtrain.runtime.worker.session import WorkerSession


def new_run(folder):
    return Run.newest(str(folder), Access())


def claim_entry(spec, **fields):
    usual = {"job_id": "job", "cluster": "", "code": "code", "fingerprint": "", "try_number": 1}
    return Claim(spec=spec, **usual | fields)


def claim(run, spec=None, fingerprint="same", try_number=1, cluster="http://127.0.0.1:9"):
    """Begin the next attempt, and return its number."""

    def make_entry(state):
        number = len(state.attempts) + 1
        given = {"cluster": cluster, "fingerprint": fingerprint, "try_number": try_number}
        return claim_entry(spec or Spec("train:main"), job_id=f"job-{number}", attempt=number, **given)

    return run.journal.append(make_entry).attempt


def stored_entries(run):
    """The journal's files as they are, without the code that parses them."""
    return [json.loads(run.store.read(entry_key(number))) for number in range(1, run.journal.read().length + 1)]


def store_entry(run, **fields):
    """Write the journal's next file directly, as another release or another clock would."""
    entry = {"format": 1, "id": uuid.uuid4().hex, "time": time.time(), **fields}
    assert run.store.create(entry_key(run.journal.read().length + 1), encode(entry))
    run.journal.read()


class Job:
    """A new attempt of a run in a folder, with its coordinator on a thread. It is that coordinator's client too."""

    def __init__(self, run, spec=None):
        self.run = run
        self.attempt = claim(run, spec)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._coordinator = Coordinator(run.uri, self.attempt)
        state = run.journal.state
        self.context = AttemptContext(run.uri, state.run_id, self.attempt, state.spec, self)

    def call(self, method, *arguments):
        return asyncio.run_coroutine_threadsafe(self._coordinator.call(method, *arguments), self._loop).result(60)

    def log(self):
        return "\n".join(self.call(Progress.poll, []).log_lines)

    def train(self, function, ranks=1, trial=""):
        """Call `function(session)` on each rank. Returns what each returned, or the `Outcome` of what it raised."""
        outcomes = self._start_workers(function, ranks, trial)
        while self.call(Resume.falls_back, trial):
            outcomes = self._start_workers(function, ranks, trial)
        self.call(Commits.close, False)
        return outcomes

    def _start_workers(self, function, ranks, trial):
        token = uuid.uuid4().hex

        def work(rank):
            session = WorkerSession(self.context, RankInfo(trial, token, rank, ranks), "node")
            try:
                session.begin()
                value = function(session)
                session.finish()
                return value
            except BaseException as error:
                return session.fail(error)
            finally:
                session.close()

        # Plain threads, as in Ray. A DataLoader's worker that is forked from a pool's thread exits with code 1.
        results = [Future() for _ in range(ranks)]
        for rank, result in enumerate(results):
            threading.Thread(target=_settle, args=(result, work, rank), daemon=True).start()
        return [result.result() for result in results]


def _settle(future, work, *arguments):
    try:
        future.set_result(work(*arguments))
    except BaseException as error:
        future.set_exception(error)


def report(session, metrics, **files):
    """Report a checkpoint of text files, in a folder that is gone right after."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(str(text))
        session.report(metrics, folder)
