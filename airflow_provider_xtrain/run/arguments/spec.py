"""The operators' arguments, each declared once: its type, its check and its default.

Templating, the checks at parse time, `xtrain run` and the stored spec all follow from these declarations. The
operators' `__init__` repeats the names and defaults, and a test compares them. docs/contributing.md has the steps.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from ..values import Json, build, flatten
from . import checks, kuberay_checks, script_checks, search_checks
from .checks import one_of, optional, whole
from .location import clean_uri
from .metric_names import usual_mode
from .script_args import options_by_name

NO_TEMPLATES = "no templates"
"""Marks an argument that Airflow does not render."""

PATH = "path"
"""Marks an argument that may be a relative path. In a file of `xtrain run`, that begins at the file's folder."""

FUNCTION = "entrypoint"
SCRIPT = "script"
RAY_SCRIPT = "ray_script"
"""These mark the kinds of program that take an argument. All kinds take one that has none of the three marks."""


class OnlyInAirflow(str):
    """Marks an argument that `xtrain run` refuses. Its text says what to use instead."""


ORPHAN_TIMEOUT = 6 * 3600.0
KUBERAY_ORPHAN_TIMEOUT = 1800.0
"""What `orphan_timeout="auto"` means."""

LONGEST_DEFAULT_STOP = 3600.0
"""Without a `stop_timeout`, a stop waits for the last save while that makes progress, but no longer than this."""


@dataclass(frozen=True)
class TaskOptions:
    """The arguments that say how a try runs. They are not stored, and may hold secrets."""

    code_dir: Annotated[str | None, optional(checks.text), PATH] = None
    storage: Annotated[str | None, optional(clean_uri), PATH] = None
    ray_conn_id: Annotated[
        str | None, checks.unchecked, OnlyInAirflow("Use ray_address, with the token in RAY_AUTH_TOKEN.")
    ] = "xtrain_default"
    ray_address: Annotated[str | None, checks.unchecked] = None
    kuberay: Annotated[Json | str | None, optional(kuberay_checks.kuberay), PATH] = field(default=None, repr=False)
    kubernetes_conn_id: Annotated[
        str | None, checks.unchecked, OnlyInAirflow("Use KUBECONFIG, whose current context is taken.")
    ] = "kubernetes_default"
    aws_conn_id: Annotated[str | None, checks.unchecked, OnlyInAirflow("Use the AWS_* variables or a profile.")] = None
    runtime_env: Annotated[Json, checks.runtime_env] = field(default_factory=dict, repr=False)
    entrypoint_resources: Annotated[dict[str, float] | None, checks.resources] = None
    on_change: Annotated[str, one_of("fail", "resume", "restart")] = "fail"
    may_change: Annotated[list[str], checks.names] = field(default_factory=list)
    on_finished: Annotated[str, one_of("restart", "resume")] = "restart"
    keep_runs: Annotated[
        int | None, optional(whole(1)), OnlyInAirflow("Use `xtrain prune STORAGE --older-than 30d`.")
    ] = None
    forward_credentials: Annotated[bool, checks.flag, NO_TEMPLATES] = False
    deferrable: Annotated[bool | None, optional(checks.flag), NO_TEMPLATES, OnlyInAirflow("Leave it out.")] = None
    poll_interval: Annotated[float | None, optional(checks.seconds), NO_TEMPLATES] = None


@dataclass(frozen=True)
class Sweep:
    """The arguments that only `XTuneOperator` takes. They are part of the spec."""

    search_space: Annotated[Json | str, search_checks.search_space] = field(default_factory=dict)
    """Plain data, or the `module:function` that returns Ray's own objects."""

    num_samples: Annotated[int, search_checks.num_samples] = 1
    searcher: Annotated[Json | None, optional(search_checks.named(search_checks.SEARCHERS))] = None
    scheduler: Annotated[Json | None, optional(search_checks.named(search_checks.SCHEDULERS))] = None
    max_concurrent_trials: Annotated[int | None, optional(whole(1))] = None
    resources_per_trial: Annotated[dict[str, float] | None, checks.resources] = None
    stop: Annotated[dict[str, float] | str | None, search_checks.stop] = None
    time_budget: Annotated[float | None, optional(checks.seconds)] = None
    fail_fast: Annotated[bool, checks.flag] = False
    errored_trials: Annotated[str, one_of("resume", "restart", "ignore")] = "resume"
    resume_unfinished: Annotated[bool, checks.flag] = True
    callbacks: Annotated[list[Json], search_checks.callbacks] = field(default_factory=list)

    def trial_count(self) -> int | None:
        """How many trials the sweep will have, if that is known before it runs."""
        if isinstance(self.search_space, str) or self.num_samples < 0:
            return None
        if search_checks.nests_distributions(self.search_space):
            return None
        if self.searcher and (":" in self.searcher["name"] or self.searcher.get("points_to_evaluate")):
            return None
        return self.num_samples * search_checks.grid_size(self.search_space)


@dataclass(frozen=True)
class Spec:
    """The arguments that describe the training. The job reads them from the journal, so they hold no secret."""

    entrypoint: Annotated[str, optional(checks.import_path)]
    """Empty if there is a `script` or a `ray_script`."""

    config: Annotated[Json, checks.mapping, FUNCTION] = field(default_factory=dict)
    num_workers: Annotated[int | list[int] | None, optional(checks.workers)] = 1
    """A count, `[min, max]`, or None in a sweep whose trials are not distributed."""

    use_gpu: Annotated[bool, checks.flag] = False
    resources_per_worker: Annotated[dict[str, float] | None, checks.resources] = None
    metric: Annotated[str | None, optional(checks.text)] = None
    metric_mode: Annotated[str | None, optional(one_of("min", "max"))] = None
    keep_checkpoints: Annotated[int | None, optional(whole(1))] = None
    keep_artifacts: Annotated[bool | None, optional(checks.flag), NO_TEMPLATES] = None
    """With None, the artifacts of a script are kept, and those of a function that makes no checkpoint."""

    resume_from_checkpoint: Annotated[str | None, optional(checks.warm_start), PATH] = None
    datasets: Annotated[dict[str, Json], checks.datasets, FUNCTION] = field(default_factory=dict)
    max_failures: Annotated[int | None, optional(whole(-1))] = None
    schedule_timeout: Annotated[float | None, optional(checks.seconds)] = 3600.0
    stall_timeout: Annotated[float | str | None, checks.or_auto(optional(checks.seconds))] = checks.AUTO
    """With "auto", the limit is learned from the run, and a job that is still working is left alone."""

    orphan_timeout: Annotated[float | None, checks.or_auto(optional(checks.seconds))] = ORPHAN_TIMEOUT
    stop_timeout: Annotated[float | None, optional(checks.seconds)] = None
    trainer: Annotated[str | None, optional(checks.import_path), FUNCTION] = None
    trainer_options: Annotated[Json, checks.mapping, FUNCTION, SCRIPT] = field(default_factory=dict)
    background_upload: Annotated[bool, checks.flag, NO_TEMPLATES] = True
    sweep: Sweep | None = None
    script: Annotated[str | None, optional(script_checks.script)] = None
    args: Annotated[list[str], script_checks.command_line, SCRIPT, RAY_SCRIPT] = field(default_factory=list)
    resume_args: Annotated[list[str], script_checks.command_line, SCRIPT] = field(default_factory=list)
    checkpoint_glob: Annotated[str | None, optional(script_checks.checkpoint_glob), SCRIPT] = None
    checkpoint_marker: Annotated[str | None, optional(script_checks.path_inside), SCRIPT] = None
    warm_start_args: Annotated[list[str], script_checks.command_line, SCRIPT] = field(default_factory=list)
    exclude: Annotated[list[str], script_checks.exclude, SCRIPT, RAY_SCRIPT] = field(default_factory=list)
    inputs: Annotated[dict[str, str], script_checks.inputs] = field(default_factory=dict)
    metric_patterns: Annotated[dict[str, str], script_checks.metric_patterns, SCRIPT] = field(default_factory=dict)
    secret_env: Annotated[dict[str, Json], checks.secret_env] = field(default_factory=dict)
    """Where Airflow keeps each value, and never the value."""

    keep_every_steps: Annotated[int | None, optional(whole(1))] = None
    on_nan: Annotated[str, one_of("fail_at_end", "fail", "warn")] = "fail_at_end"
    max_train_time: Annotated[float | None, optional(checks.seconds), FUNCTION, SCRIPT] = None
    ray_script: Annotated[str | None, optional(script_checks.script)] = None
    max_errored_trials: Annotated[int, whole(0)] = 0
    from_previous: bool = False
    """The argument `resume_from_checkpoint` was "previous". In a claim, that field has the URI that was chosen."""

    retention_metric: str | None = None
    """What retention ranks by, in place of `metric`: a Ray program's `checkpoint_score_attribute`, or "" for none."""

    retention_mode: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Spec":
        sweep = fields.get("sweep")
        if not sweep:
            return build(cls, fields)
        # Formats 1 and 2 have `max_errored_trials` inside `sweep`.
        max_errored_trials = sweep.get("max_errored_trials", fields.get("max_errored_trials", 0))
        return build(cls, {**fields, "sweep": build(Sweep, sweep), "max_errored_trials": max_errored_trials})

    @property
    def program(self) -> str:
        """The script or function that is run, as logs and pages name it."""
        return self.script or self.ray_script or self.entrypoint

    @property
    def mode(self) -> str:
        """How `metric` ranks. A run that has started with a name that does not tell goes on with "min"."""
        return self.metric_mode or usual_mode(self.metric or "") or "min"

    @property
    def keeps_artifacts(self) -> bool:
        """Whether the workers' folders are kept."""
        if self.keep_artifacts is None:
            return bool(self.script)
        return self.keep_artifacts

    @property
    def keeps_program_folder(self) -> bool:
        return bool(self.ray_script) and self.keep_artifacts is not False

    def keeps_artifacts_at_end(self, has_checkpoint: bool) -> bool:
        """If a training has made no checkpoint, its working folder may hold the only copy of its model."""
        return self.keeps_artifacts or (self.keep_artifacts is None and not has_checkpoint and not self.sweep)

    @property
    def loads_its_source_again(self) -> bool:
        """Whether a run with a checkpoint still needs `resume_from_checkpoint`: for new trials, or on a resume."""
        return bool(self.sweep or self.ray_script or self.warm_start_args)

    @property
    def longest_stop(self) -> float:
        """Seconds within which a job that is told to stop has ended: its last save, and then its last entry."""
        return (self.stop_timeout or LONGEST_DEFAULT_STOP) + 45

    def uses_s3(self, storage: str) -> bool:
        dataset_uris = (dataset.get("uri", "") for dataset in self.datasets.values())
        uris = storage, self.resume_from_checkpoint or "", *dataset_uris, *self.inputs.values()
        return any(uri.startswith("s3://") for uri in uris)

    def identity(self) -> Json:
        """The values that `on_change` guards, under the names that `may_change` takes."""
        values: Json = {"entrypoint": self.entrypoint}
        if self.script:
            values |= {"script": self.script, **options_by_name(self.args)}
        if self.ray_script:
            values |= {"ray_script": self.ray_script, **options_by_name(self.args)}
        values["resume_from_checkpoint"] = checks.PREVIOUS if self.from_previous else self.resume_from_checkpoint
        values |= {f"datasets.{key}": value for key, value in flatten(self.datasets, ".").items()}
        values |= {f"inputs.{path}": uri for path, uri in self.inputs.items()}
        values |= {f"config.{key}": value for key, value in flatten(self.config, ".").items()}
        return values

    def search(self) -> Json:
        """The values that Tune's saved state depends on, which therefore cannot change when a sweep resumes."""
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
            "metric_mode": self.mode,
        }
