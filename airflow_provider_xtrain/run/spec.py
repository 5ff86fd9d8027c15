"""What a run trains, and with what. A claim stores it, so it holds no secret."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .values import Json, build, flatten


@dataclass(frozen=True)
class Sweep:
    search_space: Json | str = field(default_factory=dict)
    """Plain data, or the `module:function` that returns Ray's own objects."""

    num_samples: int = 1
    searcher: Json | None = None
    scheduler: Json | None = None
    max_concurrent_trials: int | None = None
    resources_per_trial: dict[str, float] | None = None
    stop: dict[str, float] | str | None = None
    time_budget: float | None = None
    fail_fast: bool = False
    errored_trials: str = "resume"
    resume_unfinished: bool = True
    max_errored_trials: int = 0


@dataclass(frozen=True)
class Spec:
    entrypoint: str
    config: Json = field(default_factory=dict)
    num_workers: int | list[int] | None = 1
    """A count, `[min, max]`, or None in a sweep whose trials are not distributed."""

    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    metric: str | None = None
    metric_mode: str = "min"
    keep_checkpoints: int | None = None
    keep_artifacts: bool = False
    resume_from_checkpoint: str | None = None
    datasets: dict[str, Json] = field(default_factory=dict)
    max_failures: int | None = None
    schedule_timeout: float | None = 3600.0
    stall_timeout: float | None = None
    orphan_timeout: float | None = 6 * 3600.0
    trainer: str | None = None
    trainer_options: Json = field(default_factory=dict)
    background_upload: bool = True
    sweep: Sweep | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Spec:
        sweep = fields.get("sweep")
        return build(cls, {**fields, "sweep": sweep and build(Sweep, sweep)})

    def uses_s3(self, storage: str) -> bool:
        uris = [storage, self.resume_from_checkpoint or "", *(dataset["uri"] for dataset in self.datasets.values())]
        return any(uri.startswith("s3://") for uri in uris)

    def identity(self) -> Json:
        """What makes this the same training as another, under the names that `may_change` takes."""
        return {
            "entrypoint": self.entrypoint,
            "resume_from_checkpoint": self.resume_from_checkpoint,
            **{f"config.{key}": value for key, value in flatten(self.config, ".").items()},
        }

    def search(self) -> Json:
        """What a sweep's saved state has built in, and so cannot change while it resumes."""
        if self.sweep is None:
            return {"operator": "XTrainOperator"}
        sweep = self.sweep
        return {
            "operator": "XTuneOperator",
            **flatten({"search_space": sweep.search_space}, "."),
            "num_samples": sweep.num_samples,
            "searcher": sweep.searcher,
            "scheduler": sweep.scheduler,
            "metric": self.metric,
            "metric_mode": self.metric_mode,
        }
