"""Builds what a try launches from its checked arguments. The operators, `xtrain run` and `run_locally` share this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..run.arguments.spec import Spec, TaskOptions
from ..run.decisions.decide import Try
from ..run.journal.state import State
from .bundle import Package, code_package
from .clusters.kuberay.ray_cluster import ray_cluster_of
from .request import JobRequest
from .script_folder import locate_script


def job_request(
    spec: Spec,
    options: TaskOptions,
    start: Path,
    *,
    storage_variables: Mapping[str, str] | None = None,
    read_secrets: Callable[[], Mapping[str, str]] = dict,
    module: Package | None = None,
    label: str = "",
    excludes: Sequence[str] = (),
) -> JobRequest:
    """Relative paths begin at `start`. `excludes`, if given, take the place of those in `runtime_env`."""
    folder = None
    if options.code_dir:
        folder = start / Path(options.code_dir).expanduser()
    if not spec.entrypoint and "working_dir" not in options.runtime_env:
        script, folder = locate_script(spec.program, folder, start)
        spec = replace(spec, ray_script=script) if spec.ray_script else replace(spec, script=script)
    code = None
    if folder:
        code = code_package(folder, excludes or options.runtime_env.get("excludes", ()))
    ray_cluster = None
    if options.kuberay:
        ray_cluster = ray_cluster_of(options.kuberay, spec, start)
    return JobRequest(
        spec=spec,
        code=code,
        module=module,
        runtime_env=options.runtime_env,
        storage_variables=storage_variables or {},
        entrypoint_resources=options.entrypoint_resources,
        label=label,
        read_secrets=read_secrets,
        ray_cluster=ray_cluster,
    )


def next_try(request: JobRequest, options: TaskOptions, state: State) -> Try:
    """A try outside Airflow, which takes its number from the run."""
    earlier_tries = state.attempt.try_number if state.attempt else 0
    return Try(
        spec=request.spec,
        fingerprint=request.fingerprint,
        number=earlier_tries + 1,
        on_change=options.on_change,
        may_change=options.may_change,
        on_finished=options.on_finished,
    )
