"""Show a run: its attempts with the cause of each end, its checkpoints, its trials and its result.

It reads the storage only, so it works after the cluster and Airflow's database are gone.
"""

import argparse
import json
import time

from rich.filesize import decimal

from ..run.history.resume_check import describe_resume
from ..run.history.time_spent import TimeSpent
from ..run.values import Json, build, describe
from . import locations, output
from .summary import in_full


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    about = in_full(locations.find_run(options.uri))
    if options.json:
        output.print_json(about)
    else:
        _print_run(about)
    return 0


def print_result(result: Json, as_json: bool = False) -> None:
    if as_json:
        output.print_json(result)
        return
    for name, value in result.items():
        if value is None or name in ("trials", "resumes"):
            continue
        if name in ("metrics", "best_metrics"):
            text = describe(value, most=20)
        elif isinstance(value, str):
            text = value
        else:
            text = json.dumps(value, ensure_ascii=False)
        output.say(f"{name:<16} {text}")


def _print_run(about: Json) -> None:
    output.say(f"{about['run_uri']}\n{about['kind'].capitalize()} of {about['function']}: {about['status']}")
    key = "config" if about["spec"]["entrypoint"] else "args"
    output.say(f"{key.title()}: {json.dumps(about['spec'][key], ensure_ascii=False)}\n")
    output.table(
        ("Attempt", "Try", "Started", "Took", "Useful", "Restarts", "Cause", "Message"),
        map(_attempt_row, about["attempts"]),
    )
    if about["time_spent"]:
        spent = build(TimeSpent, about["time_spent"])
        output.say(f"The time was {spent.describe()}.")
    if about["source_checkpoint"]:
        output.say(f"It started from {about['source_checkpoint']}")
    for resume in about["resumes"]:
        trial = f"Trial {resume['trial']}: " if resume["trial"] else ""
        output.say(trial + describe_resume(resume))
    diverged = about["diverged"]
    if diverged:
        output.say(f"It diverged at step {diverged['step']}: {diverged['metric']} is NaN or infinite.")
    if about["abandoned"]:
        steps = ", ".join(str(checkpoint["step"]) for checkpoint in about["abandoned"])
        output.say(f"Checkpoints that a rewind abandoned: steps {steps}.")
    if about["stages"]:
        output.say()
        output.table(("Stage", "Class", "Status", "Trials", "Step", "Metrics"), map(_stage_row, about["stages"]))
    trials = about["trials"]
    if trials:
        output.say()
        output.table(("Trial", "Status", "Iterations", "Params", "Metrics"), map(_trial_row, trials))
    output.say()
    checkpoints = about["checkpoints"]
    if checkpoints:
        output.table(("Step", "Size", "Note", "Metrics", "Checkpoint"), map(_checkpoint_row, checkpoints))
    else:
        output.say("It has no checkpoint.")
    detail = about["attempts"][-1]["detail"]
    if about["result"]:
        output.say()
        print_result(about["result"])
    elif detail:
        output.say(f"\n{detail.rstrip()}")


def _attempt_row(attempt: Json) -> tuple[object, ...]:
    took = output.duration((attempt["ended"] or time.time()) - attempt["started"])
    message = (attempt["message"] or "").strip().partition("\n")[0][:300]
    started = output.moment(attempt["started"])
    useful = attempt["time_spent"] and f"{attempt['time_spent']['useful_share']:.0%}"
    restarts = len(attempt["restarts"])
    return attempt["number"], attempt["try_number"], started, took, useful, restarts, attempt["cause"], message


def _stage_row(stage: Json) -> tuple[object, ...]:
    metrics = describe(stage["metrics"], most=4)
    return stage["number"], stage["name"], stage["status"], stage["trial_count"] or None, stage["step"], metrics


def _trial_row(trial: Json) -> tuple[object, ...]:
    outcome = describe(trial["metrics"], most=4)
    if trial["error"]:
        outcome = trial["error"].strip().partition("\n")[0]
    return trial["id"], trial["status"], trial["iterations"], describe(trial["params"]), outcome


def _checkpoint_row(checkpoint: Json) -> tuple[object, ...]:
    notes = ", ".join(note for note in ("best", "pinned", "protected", "diverged") if checkpoint[note])
    metrics = describe(checkpoint["metrics"], most=4)
    return checkpoint["step"], decimal(checkpoint["bytes"]), notes, metrics, checkpoint["uri"]
