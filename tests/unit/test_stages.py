"""What each `fit()` of a Ray program does on a retry, judged without a cluster."""

import enum
import subprocess
import sys
from dataclasses import replace

import numpy
import pytest
from ray import tune

from airflow_provider_xtrain.checkpoint.retention import training_result
from airflow_provider_xtrain.cli.prune import make_plan
from airflow_provider_xtrain.lifecycle.reopening import rewind
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.decide_stage import decide_stage
from airflow_provider_xtrain.run.decisions.result import record_outcome
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Commit, StageEntered, StageFinished
from airflow_provider_xtrain.run.journal.snapshot import load_snapshot, save_snapshot
from airflow_provider_xtrain.runtime.common.controller_files import read_value, write_value
from airflow_provider_xtrain.runtime.program.settings import describe_settings
from tests.support.runs import Job, claim_entry, new_run

FIRST = StageEntered(1, "Tuner", "/runs/a", {"search_space.lr": "Float", "config.epochs": 2}, "code", {})
SECOND = StageEntered(2, "TorchTrainer", "/runs/b", {"config.lr": 0.1}, "code", {})


def write(run, *entries):
    for entry in entries:
        run.journal.append(lambda _, entry=entry: entry)


def commit(step, stage):
    return Commit(Checkpoint(f"attempts/1/checkpoints/{stage}-{step}", {}, {}, step, step), [])


def claim(fingerprint="same", **options):
    return claim_entry(Spec("", ray_script="a.py"), fingerprint=fingerprint, **options)


def changed(stage, **values):
    return replace(stage, settings=stage.settings | {key.replace("__", "."): value for key, value in values.items()})


@pytest.fixture
def run(tmp_path):
    """Its first stage has finished, and its second has a checkpoint."""
    made = new_run(tmp_path)
    write(made, claim(), FIRST, commit(1, "a"), commit(2, "a"), commit(3, "a"), StageFinished({}))
    write(made, SECOND, commit(5, "b"))
    return made


@pytest.mark.parametrize(
    ("options", "wanted", "action"),
    [
        ({}, FIRST, "return"),
        ({}, SECOND, "resume"),
        ({}, replace(SECOND, number=3), "start"),
        ({}, replace(SECOND, code="a bug was fixed"), "resume"),
        ({}, changed(SECOND, config__lr=0.2), "refuse"),
        ({"may_change": ["lr"]}, changed(SECOND, config__lr=0.2), "resume"),
        ({"on_change": "resume"}, changed(SECOND, config__lr=0.2), "resume"),
        ({"on_change": "restart"}, changed(SECOND, config__lr=0.2), "start_over"),
        ({"on_change": "resume"}, changed(FIRST, search_space__lr="Integer"), "refuse"),
        ({"may_change": ["epochs"]}, changed(FIRST, config__epochs=9), "return"),
        ({"may_change": ["epochs"], "fingerprint": "edited"}, changed(FIRST, config__epochs=9), "resume"),
    ],
)
def test_the_table(run, options, wanted, action):
    write(run, claim(**options))
    assert decide_stage(run.journal.state, wanted).action == action


@pytest.mark.parametrize(
    ("wanted", "action"),
    [
        (SECOND, "resume"),
        (changed(SECOND, config__lr=0.2), "start_over"),
        (replace(SECOND, code="it captures another value"), "start_over"),
        (replace(SECOND, code=""), "start_over"),
    ],
)
def test_a_stage_after_one_that_was_rewound_goes_on_only_if_nothing_differs(run, wanted, action):
    record_outcome(run, 1, Outcome("stopped", "it was stopped"))
    rewind(run, 1, stage=1)
    write(run, claim())

    assert decide_stage(run.journal.state, FIRST).reason.endswith("resumes from step 1.")
    assert decide_stage(run.journal.state, wanted).action == action


def test_each_stage_has_its_own_checkpoints_and_all_stay_stored(run):
    write(run, replace(SECOND, reset=True), commit(1, "c"))
    save_snapshot(run.store, run.journal.state)
    state = load_snapshot(run.store)

    assert [[checkpoint.step for checkpoint in state.at_stage(number).kept()] for number in (1, 2)] == [[1, 2, 3], [1]]
    assert len(state.stored_paths) == 5


def test_pruning_reaches_every_stage(run):
    record_outcome(run, 1, Outcome("stopped", "it was stopped"))
    plan = make_plan(run.journal.state, {}, keep=1, keep_pinned=False)
    assert sorted(path[-3:] for path in plan.reasons) == ["a-1", "a-2"]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("run-2027-01-01_02-14-54", "run-2027-01-02_11-00-03", True),
        ("run_20270101-0214", "run_20270102-1100", True),
        ("run1798769694", "run1798769999", True),
        ("run-1798769694.25", "run-1798769999.517", True),
        ("run-9f1c22ab", "run-03ee71c4", True),
        ("9f1c22ab-03ee-41c4-a001-0123456789ab", "11111111-2b2b-4ccc-8ddd-ba9876543210", True),
        ("resnet18", "resnet50", False),
        ("fold-1", "fold-2", False),
    ],
)
def test_only_a_timestamp_or_a_random_id_in_the_runs_name_is_no_change(first, second, is_same):
    settings = [describe_settings({"config": {"output": f"out/{name}"}}, name) for name in (first, second)]
    assert (settings[0] == settings[1]) == is_same


def test_settings_hold_no_address_of_an_object():
    config = {"lr": tune.loguniform(0.1, 1), "transform": numpy.log1p, "rate": numpy.float32(2), "model": object()}
    settings = describe_settings({"config": config}, None)
    assert "LogUniform" in settings["config.lr"]
    assert "0x" not in str(settings)
    assert settings["config.rate"] == 2


def test_a_function_that_uses_the_programs_own_class_has_one_digest_in_every_process():
    program = """
import dataclasses, sys
from airflow_provider_xtrain.runtime.program.settings import code_digest
@dataclasses.dataclass
class Net:
    def forward(self): return Net()
for width in (1, 2):
    print(code_digest(lambda: (Net(), width), {"net": Net()}))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]).split() for _ in range(2))
    assert first == second
    assert first[0] != first[1]


def test_a_result_reaches_the_other_processes_without_the_programs_own_classes(tmp_path):
    class Phase(enum.IntEnum):
        TRAIN = 1

    def train(session):
        session.report({"phase": Phase.TRAIN, "is_last": True})
        return session.last_row

    job = Job(new_run(tmp_path / "run"))
    (last_row,) = job.train(train)
    write_value(tmp_path / "report", training_result(job.run.journal.read(), last_row))

    assert repr(read_value(tmp_path / "report")["metrics"]) == "{'phase': 1, 'is_last': True}"
