"""`XTuneOperator`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..run.search import SWEEP_CHECKS, check_sweep, sweep_spec
from ..templating import Late
from .base import Seconds, TrainingOperator

if TYPE_CHECKING:
    from ..run.spec import Spec
    from ..run.values import Json


class XTuneOperator(TrainingOperator):
    """Run a Ray `Tuner`. A retry or a clear restores the sweep: finished trials stay, and the others resume.

    With `num_workers`, each trial is a `TorchTrainer` running the function that `XTrainOperator` takes. Without it,
    the entrypoint is a Tune function or a `Trainable` class.

    Returns what `XTrainOperator` does, for the best trial, and `best_config`, `trials` and `trials_table`.
    """

    template_fields: Sequence[str] = (*TrainingOperator.template_fields, *SWEEP_CHECKS)
    ui_color = "#e6dcfa"

    def __init__(
        self,
        *,
        search_space: Mapping[str, Any] | Late | None = None,
        num_samples: int | Late = 1,
        searcher: Mapping[str, Any] | Late | None = None,
        scheduler: Mapping[str, Any] | Late | None = None,
        max_concurrent_trials: int | Late | None = None,
        resources_per_trial: Mapping[str, Any] | Late | None = None,
        stop: Mapping[str, Any] | Late | None = None,
        time_budget: Seconds | None = None,
        fail_fast: bool | Late = False,
        errored_trials: Late = "resume",
        resume_unfinished: bool | Late = True,
        max_errored_trials: int | Late = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.search_space = search_space
        self.num_samples = num_samples
        self.searcher = searcher
        self.scheduler = scheduler
        self.max_concurrent_trials = max_concurrent_trials
        self.resources_per_trial = resources_per_trial
        self.stop = stop
        self.time_budget = time_budget
        self.fail_fast = fail_fast
        self.errored_trials = errored_trials
        self.resume_unfinished = resume_unfinished
        self.max_errored_trials = max_errored_trials
        self._check_settled(self._given(XTuneOperator.template_fields), check_sweep)

    def _spec(self, arguments: Json) -> Spec:
        return sweep_spec({**arguments, **self._given(SWEEP_CHECKS)})
