"""The verdict on each resume, and the defaults that decide whether a training was good."""

import random

from airflow_provider_xtrain import cli
from airflow_provider_xtrain.run.history.resume_check import ResumeCheck
from airflow_provider_xtrain.run.history.rows import Row
from tests.support.runs import Job, new_run, report


def rows(first, values, **others):
    return [Row(step, {"loss": value, **others}, 0, 1) for step, value in enumerate(values, first)]


def verdict(earlier, lost, again):
    check = ResumeCheck(earlier, lost, None)
    any(map(check.add, again))
    return check.verdict()


def noisy(seed, count, around=2.0):
    chance = random.Random(seed)
    return [chance.gauss(around, 0.1) for _ in range(count)]


def test_equal_metrics_are_exact_whatever_the_times_are():
    lost, again = rows(4, [0.5, 0.4], seconds=1.0), rows(4, [0.5, 0.4, 0.3], seconds=9.0)

    assert verdict(rows(1, [3, 2, 1]), lost, again) == {"verdict": "exact"}


def test_other_batches_are_close_and_a_jump_differs():
    def verdicts(around):
        runs = ((rows(1, noisy(n, 50)), rows(51, noisy(n + 500, 10)), noisy(n + 999, 10, around)) for n in range(100))
        return [verdict(earlier, lost, rows(51, again))["verdict"] for earlier, lost, again in runs]

    assert verdicts(2.0).count("close") >= 97
    assert set(verdicts(3.0)) == {"differs"}


def test_a_schedule_that_was_not_saved_differs_with_both_values():
    found = verdict(rows(1, [3, 2, 1], lr=0.1), rows(4, [0.5], lr=0.01), rows(4, [0.5], lr=0.1))

    assert found == {"verdict": "differs", "metric": "lr", "step": 4, "lost": 0.01, "again": 0.1}


def test_a_step_that_goes_back_has_started_over_unless_the_lost_steps_did_too():
    assert verdict(rows(1, [3, 2, 1]), [], rows(1, [3])) == {"verdict": "started over"}
    assert verdict(rows(1, [3, 2, 1]), rows(1, [0.5]), rows(1, [0.5])) == {"verdict": "exact"}


def test_a_step_that_starts_again_in_each_epoch_has_not_started_over():
    assert verdict(rows(1, [3, 2, 1], epoch=0), [], rows(1, [0.5], epoch=1)) == {"verdict": "nothing to compare"}


def test_a_steep_curve_is_no_noise_and_few_values_allow_for_some():
    losses = [2 * 0.6**step for step in range(7)]
    assert verdict(rows(0, losses[:6]), rows(6, losses[6:]), rows(6, [0.3]))["verdict"] == "differs"
    assert verdict(rows(0, [1.0]), rows(1, [0.5]), rows(1, [0.51])) == {"verdict": "close"}


def test_with_no_lost_step_there_is_nothing_to_compare():
    assert verdict(rows(1, [3, 2, 1]), [], rows(4, [0.5])) == {"verdict": "nothing to compare"}


def test_the_log_and_xtrain_show_compare_each_resume_with_the_steps_that_were_first_lost(tmp_path, capsys):
    def attempt(losses):
        def train(session):
            if not session.start_folder():
                report(session, {"step": 1, "loss": 4.0}, model="1")
            for step, loss in enumerate(losses, 2):
                report(session, {"step": step, "loss": loss})
            raise OSError("lost")

        job = Job(run)
        job.train(train)
        return job.log()

    run = new_run(tmp_path)
    attempt([3.0, 2.0])

    for _ in range(2):
        assert "WARNING: The resume from step 1 differs: loss at step 3 was 2, and is now 2.5" in attempt([3.0, 2.5])
    assert "The resume from step 1 was exact" in attempt([3.0, 2.0])
    assert [resume["attempt"] for resume in run.journal.read().resumes] == [2, 3, 4]
    cli.main(["show", run.uri])
    assert "was exact" in capsys.readouterr().out


def test_a_function_that_never_loads_has_started_over_and_its_furthest_checkpoint_stays(tmp_path):
    run = new_run(tmp_path)
    Job(run).train(lambda session: report(session, {"step": 6}, model="6"))
    job = Job(run)
    job.train(lambda session: [report(session, {"step": step}, model="again") for step in (1, 2, 3)])

    assert [checkpoint.step for checkpoint in run.journal.read().kept()] == [6, 2, 3]
    assert [resume["verdict"] for resume in run.journal.state.resumes] == ["started over"]
