"""Default settings never rank the wrong way, or call a diverged training finished."""

import math

import pytest

from airflow_provider_xtrain import XTrainCheckpointSensor
from airflow_provider_xtrain.run.arguments.metric_names import usual_mode
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.decisions.decide import Try, decide
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.state import State
from airflow_provider_xtrain.run.losses import lasting_divergence
from tests.support.runs import Job, new_run, report

NAN = "NaN"


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        ("accuracy val_acc eval/f1 Acc@1 acc1 top5 valAccuracy mAP50 mean_iou rougeL roc_auc mean_reward r2", "max"),
        ("loss val/loss valloss eval_loss top1_error dice_loss reward_loss ppl RMSE wer cross_entropy_loss", "min"),
        ("score total objective neg_log_loss accuracy_drop loss_scale x", None),
    ],
)
def test_a_name_ranks_as_it_is_meant(names, mode):
    assert {name: usual_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


def test_the_best_accuracy_is_kept(tmp_path):
    def train(session):
        for step, accuracy in enumerate([0.1, 0.9, 0.5, 0.6, 0.7]):
            report(session, {"step": step, "accuracy": accuracy}, model="weights")

    run = new_run(tmp_path)
    Job(run, Spec("a:b", metric="accuracy")).train(train)

    assert [checkpoint.metrics["accuracy"] for checkpoint in run.journal.read().kept()] == [0.9, 0.6, 0.7]


def test_another_name_needs_a_mode_unless_its_run_has_begun(tmp_path):
    this = Try(Spec("a:b", metric="score"), "")
    refusal = decide(State(), "gone", this)
    assert (refusal.action, "Set metric_mode" in refusal.reason) == ("refuse", True)

    run = new_run(tmp_path)
    Job(run, Spec("a:b", metric="score", metric_mode="min"))
    assert decide(run.journal.read(), "gone", this).action == "resume"


def test_a_sensor_takes_the_mode_from_the_name_too():
    def wanted(metric):
        return XTrainCheckpointSensor(task_id="wait", run_uri="/run", metric=metric, threshold=0.9)._wanted()

    assert wanted("accuracy")["metric_mode"] == "max"
    with pytest.raises(InputError, match="Set metric_mode"):
        wanted("score")


@pytest.mark.parametrize(
    ("history", "since"),
    [
        ({"loss": [3, 2, NAN, NAN]}, 2),
        ({"loss": [NAN]}, 0),
        ({"loss": [3, NAN, NAN], "kl_loss": [0, 0, 0]}, 1),
        ({"val_loss": [3, 2, "Infinity", NAN]}, 2),
        ({"loss": [3, 0.0, 0.0], "grad_norm": [1, NAN, NAN]}, 1),
        ({"total_loss": [3, NAN, NAN], "reg_loss": [0, 0, 0]}, 1),
        ({"mse": [3, 2, NAN, NAN], "lr": [1, 1, 1, 1]}, 2),
        ({"loss": [3, NAN, NAN, None], "train_loss": [None, None, None, 0.1]}, 1),
        ({"val_loss": [1, NAN, NAN, NAN]}, None),
        ({"loss": [3, 2, 1, NAN]}, None),
        ({"loss": [NAN, NAN, NAN, 1]}, None),
        ({"loss": [3, 2, 1], "val_loss": [1, NAN, NAN]}, None),
        ({"loss": [3, 2, 1], "aux_loss": [1, NAN, NAN]}, None),
        ({"accuracy": [0.1, 0.2, 0.3], "val_loss": [NAN, NAN, NAN]}, None),
        ({"val_loss": [NAN, NAN, NAN, 1, NAN, NAN, NAN]}, None),
    ],
)
def test_a_loss_that_stays_nan_is_told_from_a_placeholder(history, since):
    rows = [dict(zip(history, values, strict=True)) for values in zip(*history.values(), strict=True)]

    found = lasting_divergence(enumerate(rows))

    assert (found and found[1]) == since


def test_a_training_that_ends_diverged_fails_also_when_it_is_tried_again(tmp_path):
    def train(session):
        if not session.start_folder():
            for step, loss in enumerate([1.0, math.nan, math.nan]):
                report(session, {"step": step, "loss": loss}, model="weights")

    run = new_run(tmp_path)
    for _ in range(2):
        (failure,) = Job(run).train(train)
        assert (failure.cause, failure.permanent) == ("diverged", True)
    assert run.journal.read().kept()[0].step == 0
