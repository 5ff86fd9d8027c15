"""All that a Ray job is given: its spec, code and environment. Nothing here contacts the cluster."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter

from ..run.arguments.spec import Spec, Sweep
from ..run.leases.secrets import PAD_VARIABLE
from ..run.values import Json, digest
from .bundle import Package, runtime_package

_DEFAULT_VARIABLES = {
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_ENTRYPOINT_FIELDS = {"CPU": "entrypoint_num_cpus", "GPU": "entrypoint_num_gpus", "memory": "entrypoint_memory"}
_DOLLAR = "A0_XTRAIN_DOLLAR"  # sorts first, so that Ray sets it before the variables that use it

_FIELDS_OF_FORMAT_1 = frozenset(
    """
    entrypoint config num_workers use_gpu resources_per_worker metric metric_mode keep_checkpoints keep_artifacts
    resume_from_checkpoint datasets max_failures schedule_timeout stall_timeout orphan_timeout trainer trainer_options
    background_upload sweep search_space num_samples searcher scheduler max_concurrent_trials resources_per_trial stop
    time_budget fail_fast errored_trials resume_unfinished
    """.split()  # noqa: SIM905
)
"""Never add to these. A newer field counts in the fingerprint only when it is not at its default."""


@dataclass(frozen=True)
class JobRequest:
    spec: Spec
    code: Package | None = None
    """The job's working folder."""

    module: Package | None = None
    """The function of a `@task.xtrain`."""

    runtime_env: Json = field(default_factory=dict, repr=False)
    storage_variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Where S3 is, and its keys if they are forwarded. Keys expire and change, so the fingerprint leaves them out."""

    entrypoint_resources: Mapping[str, float] | None = None
    """What the driver and the controller ask for. It only says where they run, so the fingerprint leaves it out."""

    label: str = ""
    read_secrets: Callable[[], Mapping[str, str]] = field(default=dict, repr=False)
    """The values of `secret_env`. They are read only for a new attempt, and are not part of the fingerprint."""

    ray_cluster: Json | None = field(default=None, repr=False)
    """The manifest of the RayCluster that KubeRay makes for each attempt. None on a shared cluster."""

    @property
    def packages(self) -> list[Package]:
        return [package for package in (runtime_package(), self.module, self.code) if package]

    @property
    def left_out(self) -> list[Json]:
        return list(self.code.left_out) if self.code else []

    @property
    def code_digest(self) -> str:
        return digest([package.digest for package in (self.code, self.module) if package])[:16]

    @property
    def fingerprint(self) -> str:
        """A try attaches to a running job only if their fingerprints are equal."""
        cluster = [self.ray_cluster] if self.ray_cluster else []
        return digest([_fingerprinted(self.spec), self.code_digest, self.runtime_env, *cluster])

    def body(
        self,
        run_uri: str,
        attempt: int,
        job_id: str,
        secrets_pad: str = "",
        uri_of: Callable[[Package], str] = attrgetter("uri"),
    ) -> Json:
        """The body for the Jobs API. The driver reads the spec from its claim, so this stays small."""
        # Ray expands `$NAME` in values, but only once: this keeps a `$` in a secret as it is.
        literal = {name: value.replace("$", f"${{{_DOLLAR}}}") for name, value in self.storage_variables.items()}
        env = {key: value for key, value in self.runtime_env.items() if key != "excludes"}
        stopping = {"RAY_JOB_STOP_WAIT_TIME_S": str(round(self.spec.longest_stop))}  # Ray would kill it after 3 s
        env["env_vars"] = {_DOLLAR: "$", **_DEFAULT_VARIABLES, **stopping, **literal, **env.get("env_vars", {})}
        if secrets_pad:
            env["env_vars"][PAD_VARIABLE] = secrets_pad
        ours = [uri_of(package) for package in (runtime_package(), self.module) if package]
        env["py_modules"] = [*ours, *env.get("py_modules", [])]
        if self.code:
            env["working_dir"] = uri_of(self.code)
        python = env.get("py_executable", "python")
        return {
            **self._placement(),
            "submission_id": job_id,
            "entrypoint": f"exec {python} -m airflow_provider_xtrain.runtime.driver {shlex.quote(run_uri)} {attempt}",
            "runtime_env": env,
            "metadata": {"xtrain_run_uri": run_uri, "xtrain_attempt": str(attempt)},
        }

    def _placement(self) -> Json:
        """`entrypoint_resources`, under the names that the Jobs API has for them."""
        placement: Json = {}
        for name, amount in (self.entrypoint_resources or {}).items():
            if name in _ENTRYPOINT_FIELDS:
                placement[_ENTRYPOINT_FIELDS[name]] = int(amount) if amount >= 1 else amount
            else:
                placement.setdefault("entrypoint_resources", {})[name] = amount
        return placement


def _fingerprinted(spec: Spec) -> Json:
    """The spec without newer fields that are at their defaults, so that a retry after an upgrade keeps its job."""

    def fields(given: object, defaults: object) -> Json:
        values = vars(given).items()
        return {
            name: value for name, value in values if name in _FIELDS_OF_FORMAT_1 or value != getattr(defaults, name)
        }

    # Stored fingerprints have the values that these defaults had in format 2.
    spec = replace(spec, keep_artifacts=bool(spec.keep_artifacts), metric_mode=spec.mode)
    if spec.stall_timeout == Spec.stall_timeout:
        spec = replace(spec, stall_timeout=None)
    if spec.on_nan == "warn":
        spec = replace(spec, on_nan=Spec.on_nan)
    values = fields(spec, type(spec)(""))
    if spec.sweep:  # stored fingerprints have `max_errored_trials` among the sweep's fields
        max_errored_trials = values.pop("max_errored_trials", 0)
        values["sweep"] = fields(spec.sweep, Sweep()) | {"max_errored_trials": max_errored_trials}
    return values
