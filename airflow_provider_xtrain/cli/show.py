"""Show a run: its attempts with the cause of each end, its checkpoints, its trials and its result.

It reads the storage only, so it works after the cluster and Airflow's database are gone.
"""

import argparse
import json
import time

from rich.filesize import decimal

from ..run.resume_check import describe_resume
from ..run.time_spent import TimeSpent
from ..run.values import Json, build, describe
from . import locations, output
from .summary import in_full


def add_arguments(parser: argparse.ArgumentParser) -> None:
    locations.add_run_uri(parser)
    output.add_json(parser)


def run(options: argparse.Namespace) -> int:
    (output.print_json if options.json else _print_run)(in_full(locations.find_run(options.uri)))
    return 0


def print_result(result: Json) -> None:
    shown = {name: value for name, value in result.items() if value is not None and name not in ("trials", "resumes")}
    for name, value in shown.items():
        text = describe(value, most=20) if name in ("metrics", "best_metrics") else value
        output.say(f"{name:<16} {text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)}")


def _print_run(about: Json) -> None:
    output.say(f"{about['run_uri']}\n{about['kind'].capitalize()} of {about['function']}: {about['status']}")
    key = "config" if about["spec"]["entrypoint"] else "args"
    output.say(f"{key.title()}: {json.dumps(about['spec'][key], ensure_ascii=False)}\n")
    output.table(
        ("Attempt", "Try", "Started", "Took", "Useful", "Restarts", "Cause", "Message"),
        map(_attempt_row, about["attempts"]),
    )
    if spent := about["time_spent"]:
        output.say(f"The time was {build(TimeSpent, spent).describe()}.")
    if source := about["source_checkpoint"]:
        output.say(f"It started from {source}")
    for resume in about["resumes"]:
        trial = f"Trial {resume['trial']}: " if resume["trial"] else ""
        output.say(trial + describe_resume(resume))
    if diverged := about["diverged"]:
        output.say(f"It diverged at step {diverged['step']}: {diverged['metric']} is NaN or infinite.")
    if abandoned := about["abandoned"]:
        output.say(f"Checkpoints that a rewind abandoned: steps {', '.join(str(one['step']) for one in abandoned)}.")
    if about["stages"]:
        output.say()
        output.table(("Stage", "Class", "Status", "Trials", "Step", "Metrics"), map(_stage_row, about["stages"]))
    if trials := about["trials"]:
        output.say()
        output.table(("Trial", "Status", "Iterations", "Params", "Metrics"), map(_trial_row, trials))
    output.say()
    if checkpoints := about["checkpoints"]:
        output.table(("Step", "Size", "Note", "Metrics", "Checkpoint"), map(_checkpoint_row, checkpoints))
    else:
        output.say("It has no checkpoint.")
    if about["result"]:
        output.say()
        print_result(about["result"])
    elif detail := about["attempts"][-1]["detail"]:
        output.say(f"\n{detail.rstrip()}")


def _attempt_row(one: Json) -> tuple[object, ...]:
    took = output.duration((one["ended"] or time.time()) - one["started"])
    message = (one["message"] or "").strip().partition("\n")[0][:300]
    started = output.moment(one["started"])
    useful = one["time_spent"] and f"{one['time_spent']['useful_share']:.0%}"
    return one["number"], one["try_number"], started, took, useful, len(one["restarts"]), one["cause"], message


def _stage_row(stage: Json) -> tuple[object, ...]:
    metrics = describe(stage["metrics"], most=4)
    return stage["number"], stage["name"], stage["status"], stage["trial_count"] or None, stage["step"], metrics


def _trial_row(one: Json) -> tuple[object, ...]:
    outcome = one["error"].strip().partition("\n")[0] if one["error"] else describe(one["metrics"], most=4)
    return one["id"], one["status"], one["iterations"], describe(one["params"]), outcome


def _checkpoint_row(one: Json) -> tuple[object, ...]:
    notes = ", ".join(note for note in ("best", "pinned", "protected", "diverged") if one[note])
    return one["step"], decimal(one["bytes"]), notes, describe(one["metrics"], most=4), one["uri"]
