"""The three kinds of trial. Each is a generator of committed reports, and closing it ends the trial's work."""

from __future__ import annotations

import inspect
import tempfile
import uuid
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import ray
from ray import tune
from ray.train._internal.session import _TrainingResult, get_session
from ray.tune.result import AUTO_RESULT_KEYS, RESULT_DUPLICATE, TRIAL_INFO
from ray.tune.trainable import wrap_function

from ...run.errors import InputError
from ...run.history import Row
from ...run.outcome import Outcome
from ...run.spec import Spec
from ..common import startup
from ..common.user_code import load
from ..coordinator.group import RankInfo
from ..worker.context import AttemptContext
from ..worker.session import WorkerSession

_ADDED_BY_RAY = set(AUTO_RESULT_KEYS) - {"timesteps_total", "episodes_total"}

Body = Generator[Row, None, None]


class TrialFailedError(Exception):
    """Carries an `Outcome` to Tune's controller."""


def load_trainable(spec: Spec) -> Any:
    """The Tune function or class, as a class."""
    found = load(spec.entrypoint, "entrypoint")
    if inspect.isclass(found) and issubclass(found, tune.Trainable):
        return found
    try:
        if not inspect.isclass(found):
            return wrap_function(found)
    except (TypeError, ValueError):
        pass
    raise InputError(f"entrypoint {spec.entrypoint!r} must be a function of one config, or a ray.tune.Trainable class.")


def distributed(brief: AttemptContext) -> Body:
    from ..data.datasets import read_datasets
    from ..train.workers import Workers

    workers = Workers(brief, read_datasets(brief.spec))
    with closing(workers.run()) as reports:
        for report in reports:
            yield report.row
    if workers.outcome:
        raise TrialFailedError(workers.outcome)


def single_process(brief: AttemptContext, trial_info: Any, storage: Any) -> Body:
    with _reporting(brief) as reporter:
        kind = load_trainable(brief.spec)
        startup.resume_gc()
        is_function = issubclass(kind, tune.trainable.FunctionTrainable)
        trainable = kind(config={**brief.config, TRIAL_INFO: trial_info}, storage=storage)
        try:
            yield from (_function if is_function else _class)(trainable, reporter)
        finally:
            trainable.stop()


@contextmanager
def _reporting(brief: AttemptContext) -> Iterator[WorkerSession]:
    reporter = WorkerSession(brief, RankInfo(brief.trial, uuid.uuid4().hex), ray.get_runtime_context().get_node_id())
    try:
        reporter.begin()
        yield reporter
        reporter.finish()
    except GeneratorExit:  # Tune has stopped or paused the trial
        reporter.keep_artifacts()
        raise
    except BaseException as error:
        outcome: Outcome = reporter.fail(error)
        raise TrialFailedError(outcome) from None
    finally:
        reporter.close()


def _function(trainable: Any, reporter: WorkerSession) -> Body:
    session = get_session()

    class Journalled(type(session)):  # type: ignore[misc]
        def report(self, metrics: Mapping[str, Any], checkpoint: Any = None) -> None:
            if RESULT_DUPLICATE in metrics:
                super().report(metrics)
            elif checkpoint is None:
                reporter.report(metrics)
            else:
                with checkpoint.as_directory() as folder:
                    reporter.report(metrics, folder)

        @property
        def loaded_checkpoint(self) -> Any:
            return tune.Checkpoint(latest) if (latest := reporter.latest()) else None

    tell_tune = type(session).report
    session.__class__ = Journalled
    reporter.after_report = lambda: tell_tune(session, {})  # blocks until Tune asks for the next result
    while RESULT_DUPLICATE not in trainable.train():
        assert reporter.last_row is not None
        yield reporter.last_row


def _class(trainable: Any, reporter: WorkerSession) -> Body:
    trainable._storage = None  # so that save() writes to the folder that it is given, and uploads nothing
    saves = type(trainable).save_checkpoint is not tune.Trainable.save_checkpoint
    if folder := reporter.start_folder():
        iteration = reporter.started_from.index if reporter.started_from else 0
        trainable.restore(_TrainingResult(tune.Checkpoint.from_directory(folder), {"training_iteration": iteration}))
    done = False
    while not done:
        result = trainable.train()
        done = bool(result["done"])
        metrics = {name: value for name, value in result.items() if name not in _ADDED_BY_RAY}
        with tempfile.TemporaryDirectory() as scratch:
            if saves:
                trainable.save(scratch)
            reporter.report({**metrics, **({"done": True} if done else {})}, scratch)
        assert reporter.last_row is not None
        yield reporter.last_row
