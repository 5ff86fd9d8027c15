"""`XTuneOperator`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..run.arguments.parsing import SWEEP_ARGUMENTS, templated
from ..templating import Templated
from .base import Seconds, TrainingOperator


class XTuneOperator(TrainingOperator):
    """Run a Ray `Tuner`. A retry or a clear restores the sweep: finished trials stay, and the others resume.

    It takes the arguments of `XTrainOperator`. Most sweeps add only `search_space`, `num_samples` and `metric`.

    With `num_workers`, each trial is a `TorchTrainer` running the function that `XTrainOperator` takes. Without it,
    the entrypoint is a Tune function or a `Trainable` class.

    Returns what `XTrainOperator` does, for the best trial, and `best_config`, `trials` and `trials_table`.
    """

    template_fields: Sequence[str] = (*TrainingOperator.template_fields, *templated(SWEEP_ARGUMENTS))
    ui_color = "#e6dcfa"

    def __init__(
        self,
        *,
        search_space: Mapping[str, Any] | Templated | None = None,
        num_samples: int | Templated = 1,
        searcher: Mapping[str, Any] | Templated | None = None,
        scheduler: Mapping[str, Any] | Templated | None = None,
        max_concurrent_trials: int | Templated | None = None,
        resources_per_trial: Mapping[str, Any] | Templated | None = None,
        stop: Mapping[str, Any] | Templated | None = None,
        time_budget: Seconds | None = None,
        fail_fast: bool | Templated = False,
        errored_trials: Templated = "resume",
        resume_unfinished: bool | Templated = True,
        callbacks: Sequence[Mapping[str, Any] | Templated] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_arguments(SWEEP_ARGUMENTS, locals())
