"""Running the user's Tune function or `Trainable` class inside a `Trainable` of our own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune
from ray.train._internal.session import _TrainingResult, get_session
from ray.tune.result import AUTO_RESULT_KEYS, RESULT_DUPLICATE, TRIAL_INFO
from ray.tune.trainable import FunctionTrainable, wrap_function

from ...run.values import Json

DONE_KEY: str = RESULT_DUPLICATE
"""A result with this key tells Tune that the trial has ended, and that its last result stands."""

CHECKPOINT_KEY = "xtrain_checkpoint"
"""The key under which a result gives Tune's controller the path of its committed checkpoint."""

KEYS_ADDED_BY_RAY = set(AUTO_RESULT_KEYS) - {"timesteps_total", "episodes_total"}


class FunctionRaisedError(Exception):
    """Carries any exception of the user's function out of Ray's thread."""


class _TrialStopped(SystemExit):
    """Tune's way to end a function in mid-report, as distinct from the function's own `sys.exit`."""


def class_of_function(function: Any) -> Any:
    class Exiting(wrap_function(function)):  # type: ignore[misc]
        """Ray takes `sys.exit(0)` and `StopIteration` for an orderly end, and then waits for a result in vain."""

        def _trainable_func(self, config: Json) -> None:
            try:
                super()._trainable_func(config)
            except _TrialStopped:
                raise
            except BaseException as error:
                if isinstance(error, SystemExit) and not error.code:
                    return get_session().report({DONE_KEY: True})  # type: ignore[no-any-return]
                raise FunctionRaisedError(error) from None

    return Exiting


def is_function(trainable: Any) -> bool:
    return isinstance(trainable, FunctionTrainable)


def thread_of_function() -> Any:
    """The thread in which Tune runs this process's function. None for a class."""
    return getattr(get_session(), "training_thread", None)


def make_inside(outer: Any, kind: Any, config: Json) -> Any:
    """An instance of `kind` that belongs to the same trial as `outer`."""
    trainable = kind(config={**config, TRIAL_INFO: outer._trial_info}, storage=outer._storage)
    if not is_function(trainable):
        trainable._storage = None  # so that save() writes to the folder that it is given, and uploads nothing
    return trainable


def restore(trainable: Any, folder: Path, metrics: Json) -> None:
    """The class takes its counts of iterations, timesteps and episodes from `metrics`."""
    trainable.restore(_TrainingResult(tune.Checkpoint.from_directory(folder), metrics))


def redirect_session(report: Callable[[Json, Any], None], get_checkpoint: Callable[[], Any]) -> Callable[[], None]:
    """Replace what `tune.report` and `tune.get_checkpoint` do in this process.

    Returns a function that makes the pending `train()` call return, and blocks until the next one.
    """
    session = get_session()
    report_to_tune = session.report

    def original(metrics: Json) -> None:
        try:
            report_to_tune(metrics)
        except SystemExit:
            raise _TrialStopped(0) from None

    class Redirected(type(session)):  # type: ignore[misc]
        loaded_checkpoint = property(lambda _: get_checkpoint())

        def report(self, metrics: Json, checkpoint: Any = None) -> None:
            if DONE_KEY in metrics:
                original(metrics)
            else:
                report(metrics, checkpoint)

    session.__class__ = Redirected
    return lambda: original({})
