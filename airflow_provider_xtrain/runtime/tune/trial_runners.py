"""Runs a distributed trial, a Tune function or a `Trainable` class, as a generator of committed reports."""

import inspect
import tempfile
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import ray
from ray import tune

from ...run.arguments.spec import Spec
from ...run.errors import InputError
from ...run.history.rows import Row
from ..common import startup
from ..common.user_code import load
from ..coordinator.messages import RankInfo
from ..ray_compat import trainables
from ..ray_compat.fit_calls import replacing_trainer_fit
from ..worker.context import AttemptContext
from ..worker.failure import WorkerFailedError
from ..worker.rank_monitor import monitoring
from ..worker.ray_checkpoints import CheckpointReporter, latest_checkpoint
from ..worker.session import WorkerSession

TrialRunner = Generator[Row, None, None]
"""Yields a trial's committed reports. Closing it ends the trial's work."""


class TrialFailedError(Exception):
    """Carries an `Outcome` to Tune's controller, and then the user's exception as a `WorkerFailedError`."""


def load_trainable(spec: Spec) -> Any:
    """The Tune function or class, as a class."""
    found = load(spec.entrypoint, "entrypoint")
    try:
        return as_class(found)
    except (TypeError, ValueError):
        message = f"entrypoint {spec.entrypoint!r} must be a function of one config, or a ray.tune.Trainable class."
        raise InputError(message) from None


def as_class(trainable: Any) -> Any:
    if not inspect.isclass(trainable):
        return trainables.class_of_function(trainable)
    if not issubclass(trainable, tune.Trainable):
        raise TypeError(f"{trainable.__name__} is not a ray.tune.Trainable.")
    return trainable


def distributed(context: AttemptContext) -> TrialRunner:
    from ..data.datasets import read_datasets
    from ..train.trainer import build_trainer, work_of
    from ..train.workers import Workers

    trainer = build_trainer(context, read_datasets(context.spec, context.config))
    workers = Workers(context, trainer, work_of(context.spec))
    with closing(workers.run()) as reports:
        yield from (report.row for report in reports)
    if workers.outcome:
        raise TrialFailedError(workers.outcome)


def single_process(context: AttemptContext, outer: Any, load_class: Callable[[], Any]) -> TrialRunner:
    with _session(context) as session, replacing_trainer_fit(_trainer_fit(session)):
        session.use_working_folder(Path.cwd())
        kind = load_class()
        startup.resume_gc()
        session.stopwatch.count_the_rest_as("starting")
        trainable = trainables.make_inside(outer, kind, context.config)
        try:
            run = _run_function if trainables.is_function(trainable) else _run_class
            yield from run(trainable, session)
        finally:
            trainable.stop()


def _trainer_fit(session: WorkerSession) -> Callable[[Any], Any]:
    """Ray Train is imported only if the function calls a trainer's `fit()`."""

    @cache
    def trainers() -> Any:
        from .trainers_in_trials import TrainersInTrial

        return TrainersInTrial(session)

    return lambda trainer: trainers().fit(trainer)


@contextmanager
def _session(context: AttemptContext) -> Iterator[WorkerSession]:
    actor = ray.get_runtime_context()
    gpus = sum(bundle.get("GPU", 0) for bundle in ray.util.get_current_placement_group().bundle_specs)
    rank_info = RankInfo(context.trial, uuid.uuid4().hex)
    session = WorkerSession(context, rank_info, actor.get_node_id(), gpus, ray.get_gpu_ids())
    try:
        session.begin(load_now=True)
        with monitoring(context, session.rank_info, trainables.thread_of_function):
            yield session
        session.finish()
    except GeneratorExit:  # Tune has stopped or paused the trial
        session.keep_artifacts()
        raise
    except BaseException as error:
        wrapper = error if isinstance(error, trainables.FunctionRaisedError) else error.__cause__
        cause = wrapper.args[0] if isinstance(wrapper, trainables.FunctionRaisedError) else error
        outcome = session.fail(cause)
        raise TrialFailedError(outcome, WorkerFailedError.wrap(outcome.headline(), cause)) from None
    finally:
        session.close()


def _run_function(trainable: Any, session: WorkerSession) -> TrialRunner:
    get_checkpoint = partial(latest_checkpoint, session, tune.Checkpoint)
    session.after_report = trainables.redirect_session(CheckpointReporter(session).report, get_checkpoint)
    while trainables.DONE_KEY not in trainable.train():
        assert session.last_row is not None
        yield session.last_row


def _run_class(trainable: Any, session: WorkerSession) -> TrialRunner:
    saves = type(trainable).save_checkpoint is not tune.Trainable.save_checkpoint
    folder = session.start_folder()
    if folder:
        saved = session.started_from
        trainables.restore(trainable, folder, {**saved.metrics, "training_iteration": saved.index} if saved else {})
    done = False
    while not done:
        result = trainable.train()
        done = bool(result["done"])
        metrics = {name: value for name, value in result.items() if name not in trainables.KEYS_ADDED_BY_RAY}
        if done:
            metrics["done"] = True
        with tempfile.TemporaryDirectory() as scratch:
            if saves:
                trainable.save(scratch)
            session.report(metrics, scratch)
        assert session.last_row is not None
        yield session.last_row
