"""Scripts in real processes, with the real journal and coordinator, and threads in place of Ray's workers."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

from airflow_provider_xtrain.checkpoint.listing import Listing
from airflow_provider_xtrain.checkpoint.retention import training_result
from airflow_provider_xtrain.results import download_checkpoint
from airflow_provider_xtrain.run.arguments.parsing import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.run.journal.entries import LISTING_FILE
from airflow_provider_xtrain.runtime.common.scratch import Scratch
from airflow_provider_xtrain.runtime.coordinator.commits import Commits
from airflow_provider_xtrain.runtime.coordinator.messages import RankInfo
from airflow_provider_xtrain.runtime.script import rank as script_rank
from airflow_provider_xtrain.runtime.script.process import ScriptProcess
from airflow_provider_xtrain.runtime.script.torchrun import torchrun_variables
from airflow_provider_xtrain.runtime.worker.session import WorkerSession
from tests.support.runs import Job, new_run, stored_entries
from tests.support.trainings import CODE

SAVES = """
import os, pathlib, sys
def save(path, text):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_text(str(text))
def kill_once():
    if not os.path.exists(os.environ["KILLED_FILE"]):
        save(os.environ["KILLED_FILE"], "")
        os._exit(1)
"""
"""The first lines of a script that saves files, and is killed once."""

TWO_NODES, ONE_NODE, ONE_RANK = [0, 1], [0, 0], [0]


class Task:
    """Each node has a working folder of its own, as if they shared no disk."""

    def __init__(self, folder):
        self.folder, self.run, self.code = folder, new_run(folder / "run"), folder / "code"
        shutil.copytree(CODE / "scripts", self.code)
        self.log = ""

    def attempt(self, nodes=ONE_RANK, from_previous=False, **arguments):
        """`nodes` has each rank's node. Returns rank 0's failure, or another rank's, or None."""
        spec = replace(spec_of(check_arguments(with_defaults(arguments))), from_previous=from_previous)
        job, group = Job(self.run, spec), uuid.uuid4().hex

        def work(rank):
            node = f"node-{nodes[rank]}"
            session = WorkerSession(job.context, RankInfo("", group, rank, len(nodes)), node)
            session._job_scratch = Scratch(f"attempt-{job.attempt}", self.folder / node)
            session._scratch = Scratch(group, session._job_scratch.path / "workers")
            try:
                session.begin()
                return script_rank.run_script(session, ScriptProcess(session, torchrun_variables(session, "127.0.0.1")))
            except BaseException as error:
                return session.fail(error)
            finally:
                session.close()

        def own_path(session, proposed):
            return self.folder / "disks" / session.node / proposed.parent.name / proposed.name

        with mock.patch.object(script_rank, "agree_on_path", own_path), ThreadPoolExecutor(len(nodes)) as pool:
            failures = list(pool.map(work, range(len(nodes))))
        job.call(Commits.close, True)
        self.log = job.log()
        return next(filter(None, failures), None)

    def source(self, text, nodes=ONE_RANK, **arguments):
        (self.code / "train.py").write_text(text)
        return self.attempt(nodes, script="train.py", **arguments)

    def lose_the_nodes(self):
        shutil.rmtree(self.folder / "disks", ignore_errors=True)

    @property
    def kept(self):
        return self.run.journal.read().kept()

    @property
    def result(self):
        return training_result(self.run.journal.read(), None)

    def committed_steps(self):
        return [entry["step"] for entry in stored_entries(self.run) if entry["kind"] == "checkpoint"]

    def download(self, path):
        return download_checkpoint(self.run.uri_of(path), self.folder / uuid.uuid4().hex)

    def newest(self):
        """The contents of the newest checkpoint's files, by name."""
        return texts_in(self.download(self.kept[-1].path)) if self.kept else None

    def artifacts(self):
        return self.download(self.result["artifacts"])

    def listing(self):
        return Listing.parse(self.run.store.read(f"{self.kept[-1].path}/{LISTING_FILE}"))


def texts_in(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("[!.]*") if file.is_file()}
