"""Runs the script as `__main__` in this process."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ...run.values import Json
from ..common.user_code import run_main_module
from ..worker.rank_monitor import monitoring
from ..worker.session import WorkerSession
from .commits.events import ScriptEvents
from .commits.shared import SharedState
from .folder.rules import FolderRules
from .hooks.deletions import watching_deletions
from .hooks.frameworks import Frameworks
from .hooks.lightning import hooking_lightning
from .hooks.metrics import MetricLog, reading_printed_lines, reading_tensorboard
from .hooks.optimizer import OptimizerSteps
from .hooks.ray_train import serving_ray_train
from .hooks.reports import ScriptReports
from .hooks.transformers import hooking_transformers


@dataclass(frozen=True)
class Command:
    script: str
    args: list[str]
    rules: FolderRules
    shared_file: Path
    trainers: list[Json]
    is_given_the_checkpoint: bool


def run_as_main(command: Command, session: WorkerSession, events: ScriptEvents, until: ExitStack) -> None:
    """The hooks stay until `until` is closed, as the script's threads and `atexit` functions may still save."""
    metrics = _install_hooks(command, session, events, until)
    if command.is_given_the_checkpoint:
        session.start_reader()
    until.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    try:
        run_main_module(command.script, command.args)
    finally:
        metrics.send()


def _install_hooks(command: Command, session: WorkerSession, events: ScriptEvents, until: ExitStack) -> MetricLog:
    rules = command.rules
    shared = SharedState.in_file(command.shared_file)
    metrics = MetricLog(session, events, shared)
    frameworks = Frameworks(session, rules, events, shared, metrics, command.trainers)
    reports = ScriptReports(events, shared, metrics)
    session.before_loop = reports.before_own_checkpoint
    until.enter_context(serving_ray_train(session, reports))
    until.enter_context(monitoring(session.context, session.rank_info))
    until.enter_context(OptimizerSteps(rules, events, shared, metrics).installed())
    until.enter_context(hooking_transformers(frameworks))
    until.enter_context(hooking_lightning(frameworks))
    if session.rank_info.rank == 0:
        until.enter_context(reading_tensorboard(metrics, shared))
        until.enter_context(reading_printed_lines(metrics, session.context.spec.metric_patterns))
    if rules.checkpoint_glob:
        until.enter_context(watching_deletions(rules, events, shared))
    return metrics
