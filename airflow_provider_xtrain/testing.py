"""A helper for tests of training code. It runs the code in this process, and makes it fail and resume."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from .launch.assembly import job_request, next_try
from .launch.request import JobRequest
from .local.attempt import run_attempt
from .local.claim import claim_attempt
from .run.arguments.checks import whole
from .run.arguments.location import locate
from .run.arguments.parsing import COMMON_ARGUMENTS, check_arguments, spec_of, with_defaults
from .run.arguments.spec import TaskOptions
from .run.decisions.result import result_of
from .run.errors import InputError, suggest
from .run.history.rows import step_of
from .run.journal.folder import Run
from .run.store import Access
from .run.values import build, plain_metrics
from .runtime.common.process import say
from .runtime.coordinator.messages import Assignment
from .runtime.worker.session import WorkerSession

__all__ = ["run_locally"]


class InjectedFailure(BaseException):
    """The failure at `fail_at_step`. It is not an `Exception`, so that the training code does not catch it."""


def run_locally(
    train: Callable[..., Any] | str | None = None,
    config: Mapping[str, Any] | None = None,
    *,
    fail_at_step: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Run a training as one worker, and return what `XTrainOperator` would. What `train` raises is raised here.

    `train` is a function or a `module:function`. `arguments` are the operator's, such as `metric` or `script`.
    With `fail_at_step`, it fails as it first reports, logs or saves that step or a later one, and is then run again.
    An `AssertionError` says if it could not resume.
    """
    function = train if callable(train) else None
    entrypoint = "local:train" if function else train
    request, storage, options = _request(entrypoint, config, arguments)
    if fail_at_step is not None:
        fail_at_step = whole(0)(fail_at_step, "fail_at_step")
    failure = _Failure(fail_at_step)
    run = Run.newest(storage, Access())
    while True:
        this = next_try(request, options, run.journal.read())
        run = claim_attempt(run, request, this, say)
        if run.journal.state.result is not None:
            return result_of(run)
        try:
            run_attempt(run, request, function, partial(_FailingSession, failure))
        except InjectedFailure:
            if not run.journal.read().kept():
                raise AssertionError(
                    f"No checkpoint was committed before step {fail_at_step}, so it cannot resume."
                ) from None
        else:
            failure.check()
            return result_of(run)


def _request(
    entrypoint: Any, config: Mapping[str, Any] | None, arguments: Mapping[str, Any]
) -> tuple[JobRequest, str, TaskOptions]:
    unknown = sorted(arguments.keys() - COMMON_ARGUMENTS.keys())
    if unknown:
        raise InputError(f"There is no argument {unknown[0]!r}. {suggest(unknown[0], COMMON_ARGUMENTS)}")
    given = {"entrypoint": entrypoint, "config": config, **arguments}
    given["storage"] = locate(arguments.get("storage") or _temporary_storage(), "storage")
    given = check_arguments(with_defaults(given))
    given["runtime_env"].pop("working_dir", None)  # only a cluster fetches it, so a script must be found here
    options = build(TaskOptions, given | {"kuberay": None})
    return job_request(spec_of(given), options, Path.cwd()), given["storage"], options


def _temporary_storage() -> str:
    folder = tempfile.mkdtemp(prefix="xtrain-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class _Failure:
    def __init__(self, step: int | None) -> None:
        self._step = step
        self._has_happened = False
        self.first_step: int | None = None
        self._last_step: int | None = None
        self.has_started_over = False

    def at(self, step: int) -> None:
        if self.first_step is None:
            self.first_step = step
        self._last_step = step
        if self._step is not None and step >= self._step and not self._has_happened:
            self._has_happened = True
            raise InjectedFailure(f"fail_at_step={self._step}")

    def check(self) -> None:
        if self._step is not None and not self._has_happened:
            last = "it reported no step" if self._last_step is None else f"its last step was {self._last_step}"
            raise AssertionError(f"The training never reached fail_at_step={self._step}: {last}.")
        if self.has_started_over:
            raise AssertionError("The training started over. It must load ray.train.get_checkpoint(), and its step.")


class _FailingSession(WorkerSession):
    def __init__(self, failure: _Failure, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._failure = failure
        self._is_first_step = True

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        super().log(step, metrics)
        self._reach(step)

    def _pair_with_other_ranks(self, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> Assignment:
        earlier = self.started_from.index if self.started_from else 0
        step = step_of(plain_metrics(metrics), earlier + self._calls + 1)
        try:
            self._reach(step)
        except InjectedFailure:
            super().log(step, metrics)  # it is lost, and so can be compared with the same step after the resume
            raise
        return super()._pair_with_other_ranks(metrics, *args, **kwargs)

    def _reach(self, step: int) -> None:
        start = self.started_from
        if self._is_first_step and start:
            # A step may be logged twice, so repeating the checkpoint's step proves something only if it was the first.
            is_back = step < start.step or step == start.step == self._failure.first_step
            self._failure.has_started_over = is_back or not self._asked_for_checkpoint
        self._is_first_step = False
        self._failure.at(step)
