"""A loss that turns NaN, on the real coordinator and journal."""

import math

import pytest

from airflow_provider_xtrain import cli
from airflow_provider_xtrain.checkpoint.retention import best_checkpoint, checkpoint_paths
from airflow_provider_xtrain.lifecycle.finishing import finish_early
from airflow_provider_xtrain.lifecycle.reopening import rewind, undo_rewind
from airflow_provider_xtrain.run.arguments.spec import Spec, Sweep
from airflow_provider_xtrain.run.decisions.result import advice, record_outcome
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.failures.outcome import Outcome
from airflow_provider_xtrain.run.history.rows import read_lines, surviving
from airflow_provider_xtrain.run.journal.entries import Checkpoint, Commit, Finished, Prune, Trial, TrialUpdate
from airflow_provider_xtrain.run.journal.snapshot import load_snapshot, save_snapshot
from tests.support.runs import Job, claim, new_run, report

NAN, INF = math.nan, math.inf


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path)


def train(run, rows, **settings):
    """Commits a checkpoint with each row. A number is a loss."""

    def function(session):
        first = session.started_from.step + 1 if session.start_folder() else 1
        for step, row in enumerate(rows, first):
            report(session, {"step": step, **(row if isinstance(row, dict) else {"loss": row})}, weights=step)

    job = Job(run, Spec("a:b", **settings))
    (outcome,) = job.train(function)
    run.journal.read()
    return outcome, job.log()


def steps(run):
    return [checkpoint.step for checkpoint in run.journal.state.kept()]


def best_step(run):
    state = run.journal.state
    return state.checkpoint_at(checkpoint_paths(state.kept(), state.spec)["best_checkpoint"]).step


@pytest.mark.parametrize(("keep", "kept"), [(None, [2, 3, 7, 8]), (1, [3, 8])])
def test_the_last_finite_checkpoint_stays_and_is_the_best(run, keep, kept):
    outcome, log = train(run, [3, 2, 1, INF, NAN, NAN, NAN, NAN], keep_checkpoints=keep, on_nan="warn")

    assert (outcome, steps(run), best_step(run)) == (None, kept, 3)
    assert run.journal.state.diverged == {"": {"metric": "loss", "step": 4}}
    assert log.count("diverged at step 4") == 1
    assert f"xtrain rewind {run.uri} --step 3" in log


def test_a_good_metric_of_a_diverged_model_does_not_make_it_the_best(run):
    train(run, [{"loss": 1, "accuracy": 0.1}, {"loss": NAN, "accuracy": 0.9}], metric="accuracy", metric_mode="max")

    assert best_step(run) == 1


def test_a_checkpoint_counts_as_diverged_by_a_loss_that_was_only_logged(run):
    def function(session):
        for step, loss in enumerate([1, NAN, NAN, NAN, NAN], 1):
            session.log(step, {"loss": loss})
            report(session, {"step": step}, weights=step)

    Job(run).train(function)
    run.journal.read()

    assert (steps(run), best_step(run)) == ([1, 4, 5], 1)


@pytest.mark.parametrize(
    "rows",
    [
        [1, NAN, 1, INF, NAN, 1],
        [{"loss": 1, "grad_norm": INF, "best_loss": INF}] * 5,
        [{"loss": 1, "val_loss": NAN, "f1": NAN}] * 5,
        [1, {"f1": NAN}, {"f1": NAN}, {"f1": NAN}, 1],
    ],
    ids=["skipped steps", "mixed precision", "not computed", "a row without the loss"],
)
def test_what_is_no_divergence(run, rows):
    outcome, log = train(run, rows, on_nan="fail")

    assert (outcome, best_step(run)) == (None, len(rows))
    assert "WARNING" not in log


@pytest.mark.parametrize("rows", [[1, NAN, NAN, NAN, 1], [1, NAN, NAN], [{"mse": 1}, *[{"mse": NAN}] * 3]])
def test_on_nan_fail_spends_no_retry_and_names_the_way_back(run, rows):
    outcome, _ = train(run, rows, on_nan="fail")
    record_outcome(run, 1, outcome)

    assert (outcome.cause, outcome.permanent) == ("diverged", True)
    assert "since step 2" in outcome.message
    assert f"`xtrain rewind {run.uri} --step 1`" in advice(run.journal.state, True, run.uri)


def test_one_last_value_that_is_not_finite_gets_a_warning(run):
    outcome, log = train(run, [1, NAN], on_nan="fail")

    assert (outcome, best_step(run)) == (None, 1)
    assert "the last loss was NaN" in log


def test_a_resume_from_a_diverged_checkpoint_says_so_and_fails_again(run):
    train(run, [1, NAN, NAN, NAN], on_nan="fail")
    outcome, log = train(run, [], on_nan="fail")

    assert "resumes from step 3, where loss was not finite" in log
    assert "since step 2" in outcome.message


def test_a_run_that_recovers_is_no_longer_diverged(run):
    _, log = train(run, [NAN, NAN, NAN, 1])

    assert "finite again at step 4" in log
    assert run.journal.state.diverged == {}


def test_keep_every_steps_keeps_the_first_checkpoint_at_or_after_each_multiple(run):
    train(run, [{"step": step} for step in range(3, 40, 3)], keep_every_steps=10, keep_checkpoints=1)

    assert steps(run) == [12, 21, 30, 39]


@pytest.mark.parametrize(("step", "is_suspect"), [(None, True), (3, True), (4, False)])
def test_code_that_fails_as_it_loads_is_given_the_rewind_command(run, step, is_suspect):
    train(run, [3, 2, 1])
    record_outcome(run, Job(run).attempt, Outcome("user_error", "KeyError: 'model'", step=step))

    assert (f"xtrain rewind {run.uri} --step 2" in advice(run.journal.state, False, run.uri)) is is_suspect


def test_a_side_metric_that_is_nan_does_not_mark_a_checkpoint_whose_loss_is_finite(run):
    def function(session):
        for step in range(1, 5):
            session.report({"step": step, "loss": 1}, None)
            report(session, {"step": step, "accuracy": step, "precision": NAN if step > 1 else 1}, weights=step)

    Job(run, Spec("a:b", metric="accuracy", metric_mode="max")).train(function)
    run.journal.read()
    assert best_step(run) == 4


def test_a_loss_that_was_nan_once_and_is_never_reported_again_marks_no_later_checkpoint(run):
    _, log = train(run, [{"loss": 5, "warmup_loss": 1}, {"loss": 4, "warmup_loss": NAN}, 3, 2, 1])
    assert (best_step(run), "WARNING" in log) == (5, False)


@pytest.mark.parametrize(
    ("name", "counts"), [("value_loss", True), ("retrieval_loss", True), ("eval/loss", False), ("valLoss", False)]
)
def test_only_a_whole_word_makes_a_loss_a_validation_loss(run, name, counts):
    train(run, [{"loss": 1, name: NAN}] * 3)
    assert bool(run.journal.state.diverged) == counts


def test_a_rewind_takes_the_abandoned_steps_and_the_divergence_back_at_once(run):
    train(run, [2, 1, NAN, NAN, NAN])
    record_outcome(run, 1, Outcome("stopped", "by a person"))
    rewind(run, 2)
    finish_early(run)

    assert [row.step for row in surviving(read_lines(run))[""]] == [1, 2]
    assert run.journal.state.diverged == {}


def test_the_advice_names_the_last_checkpoint_before_the_loss_blew_up_with_its_metrics(run):
    rows = [{"val_loss": loss} for loss in (0.9, 0.5, 0.6, 40, 6e29, NAN, NAN, NAN)]
    outcome, log = train(run, rows, on_nan="fail", keep_every_steps=1)
    record_outcome(run, 1, outcome)
    said = advice(run.journal.state, False, run.uri)

    for text in (log, said):
        assert "step 3 (val_loss=0.6)" in text
        assert f"xtrain rewind {run.uri} --step 3" in text
    assert "Clearing the task resumes" not in said


@pytest.mark.parametrize("losses", [[0.9, 1e3, 1e9, 1e9], [6e29]], ids=["sound ones were dropped", "never sound"])
def test_no_rewind_is_advised_if_only_blown_up_checkpoints_are_kept(run, losses):
    _, log = train(run, [*losses, NAN, NAN, NAN], on_nan="warn")

    assert "xtrain rewind" not in log
    assert "To start over" in log


def test_code_that_raises_on_its_nan_loss_is_not_told_to_resume_from_it(run):
    train(run, [2, 1, NAN, NAN, NAN], on_nan="warn")
    record_outcome(run, 1, Outcome("user_error", "FloatingPointError", step=5))
    said = advice(run.journal.state, False, run.uri)

    assert "--step 2" in said
    assert "Clearing the task resumes" not in said


def test_a_task_with_no_try_left_is_not_told_that_a_retry_may_help(run):
    train(run, [1])
    record_outcome(run, 1, Outcome("user_error", "no", step=2))

    assert "A retry may help" in advice(run.journal.state, True)
    assert "retry" not in advice(run.journal.state, False)


def train_and_stop(run, losses):
    train(run, losses, keep_checkpoints=100)
    record_outcome(run, len(run.journal.state.attempts), Outcome("stopped", "by a person"))


def losses_of(run):
    return [row.metrics["loss"] for row in surviving(read_lines(run))[""]]


def test_an_undone_rewind_brings_back_the_checkpoints_and_the_history_though_training_went_on(run):
    train_and_stop(run, [4, 3, 2, 1])
    before = run.journal.state.kept()
    rewind(run, 2)
    train_and_stop(run, [2.5])
    assert losses_of(run) == [4, 3, 2.5]

    assert cli.main(["rewind", run.uri, "--undo"]) == 0
    assert run.journal.read().kept() == before
    assert [checkpoint.metrics["loss"] for checkpoint in run.journal.state.abandoned] == [2.5]
    train_and_stop(run, [0.5])
    assert losses_of(run) == [4, 3, 2, 1, 0.5]
    save_snapshot(run.store, run.journal.state)
    assert load_snapshot(run.store).undone_attempts == {(0, 2)}


def test_a_rewind_cuts_the_history_until_workers_start_again(run):
    train_and_stop(run, [4, 3, 2, 1])
    rewind(run, 2)
    record_outcome(run, claim(run), Outcome("unschedulable", "no GPU came"))
    assert losses_of(run) == [4, 3]


def test_rewinds_are_undone_newest_first_and_the_divergence_comes_back(run):
    train_and_stop(run, [3, 2, 1, NAN, NAN, NAN])
    rewind(run, 3)
    rewind(run, 1)

    assert undo_rewind(run).rewound_to == 3
    assert run.journal.state.diverged == {}
    assert undo_rewind(run).rewound_to == 6
    assert (steps(run), run.journal.state.diverged[""]["step"]) == ([1, 2, 3, 4, 5, 6], 4)
    with pytest.raises(InputError, match="no rewind to undo"):
        undo_rewind(run)


def test_a_rewind_cannot_be_undone_while_the_run_is_live_or_after_a_prune(run):
    train_and_stop(run, [3, 2, 1])
    abandoned = rewind(run, 1).abandoned
    train(run, [2])
    with pytest.raises(InputError, match="still training"):
        undo_rewind(run)

    record_outcome(run, 2, Outcome("stopped", "by a person"))
    run.journal.append(lambda _: Prune([], abandoned))
    with pytest.raises(InputError, match="pruned"):
        undo_rewind(run)


def test_the_tab_and_the_commands_take_a_finished_sweeps_best_from_its_result(run):
    attempt = claim(run, Spec("a:b", metric="accuracy", sweep=Sweep()))
    for trial, accuracy in (("diverged", 0.9), ("sound", 0.8)):
        metrics = {"accuracy": accuracy}
        for entry in (
            TrialUpdate(Trial(trial, "finished", {}, metrics)),
            Commit(Checkpoint(f"attempts/1/checkpoints/{trial}", {}, metrics, 1, 1, trial=trial), []),
        ):
            run.journal.append_as(attempt, lambda _, entry=entry: entry)
    run.journal.append_as(attempt, lambda _: Finished({"best_checkpoint": "attempts/1/checkpoints/sound"}))

    assert best_checkpoint(run.journal.read()).trial == "sound"
