"""Train or sweep without Airflow, and print the result.

The run is kept in STORAGE/NAME. Running the same command again attaches to its job, resumes
from its last checkpoint, or prints its result if it has finished. Ctrl-C stops the job and
keeps its checkpoints; a closed terminal leaves the job running. If another project has
the default NAME, this project gets a name of its own.

A file holds the operators' arguments by name. With a search_space it describes a sweep.

examples:
  xtrain run train:main --set lr=1e-3 --set epochs=20 --num-workers 2
  xtrain run train:main --config large.toml --with stall_timeout=600
  xtrain run train.py --with 'checkpoint_glob=out/checkpoint-*' -- --lr 3e-4
  xtrain run --with ray_script=train_ray.py -- --epochs 20
  xtrain run sweep.yaml --ray-address head:8265 --storage s3://ml/runs
"""

import argparse
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoint.ref import check_warm_start
from ..launch.assembly import job_request, next_try
from ..launch.clusters import ClusterProvider
from ..launch.clusters.embedded import EmbeddedCluster
from ..launch.clusters.kuberay import manifests
from ..launch.clusters.static import StaticCluster
from ..launch.jobs import retry_while_unreachable
from ..launch.request import JobRequest
from ..launch.supervisor import Supervisor
from ..launch.watcher import Watch
from ..run.arguments.checks import names
from ..run.arguments.location import local_home, segment
from ..run.arguments.parsing import spec_of
from ..run.arguments.spec import Spec, TaskOptions
from ..run.decisions.decide import Try, decide
from ..run.decisions.result import result_of
from ..run.errors import InputError
from ..run.journal.entries import Closed
from ..run.journal.folder import Run
from ..run.journal.state import State
from ..run.masking import start_masking
from ..run.store import Access
from ..run.values import build
from . import clusters, locations, output, projects, settings
from .show import print_result
from .stop import stop_attempt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "module:function, a script.py with its options after --, or a .yaml, .json or .toml file"
    program = parser.add_mutually_exclusive_group()
    program.add_argument("what", nargs="?", metavar="ENTRYPOINT|SCRIPT|FILE", help=what)
    program.add_argument("-m", dest="module", metavar="MODULE", help="run this module as the script")
    parser.add_argument("--local", action="store_true", help="run in this process as one worker, so breakpoint() works")
    parser.add_argument("--name", help="the run's folder in the storage (default: the file's or entrypoint's name)")
    parser.add_argument("--storage", metavar="URI", help=locations.STORAGE_HELP)
    parser.add_argument("--new", action="store_true", help="start a new generation from zero; the old one stays")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the arguments as understood, or with kuberay the RayJob, and do nothing",
    )
    output.add_json(parser, "print the result as JSON; the job's output goes to standard error")

    add = parser.add_argument_group("training").add_argument

    def repeated(flag: str, dest: str, metavar: str, what: str) -> None:
        add(flag, dest=dest, metavar=metavar, action="append", default=[], help=f"{what} (repeatable)")

    repeated("--set", "assignments", "KEY=VALUE", "one value of the function's config; a.b=1 nests")
    repeated("--config", "config_files", "FILE", "the function's config, from YAML, JSON or TOML")
    add("--code-dir", metavar="DIR", help="the folder to ship (default: this or the file's, if it has the module)")
    add("--num-workers", metavar="N", help="how many workers train (default: 1)")
    add("--use-gpu", action=argparse.BooleanOptionalAction, help="give each worker a GPU")
    add("--metric", metavar="NAME", help="the reported metric that ranks checkpoints and trials")
    add("--metric-mode", metavar="min|max", help="which way is better (default: by the metric's name)")
    add("--keep-checkpoints", metavar="N", help="how many to keep; the latest and the best always stay")
    add("--resume-from-checkpoint", metavar="URI", help="start from this while the run has no checkpoint of its own")
    add("--max-failures", metavar="N", help="restarts inside one job before it fails")
    add("--on-change", metavar="fail|resume|restart", help="what to do if the config changed (default: fail)")
    add("--may-change", metavar="KEY", action="append", help="a config key that may change on resuming (repeatable)")
    add(
        "--forward-credentials", action="store_true", default=None, help="send your AWS keys; Ray's job list shows them"
    )
    repeated("--with", "arguments", "NAME=VALUE", "any other argument of the operators")
    clusters.add_arguments(parser)
    clusters.add_kuberay(parser, "make a Ray cluster on Kubernetes for this run")


def run(options: argparse.Namespace) -> int:
    given = settings.gather(options)
    arguments = given.arguments
    task = build(TaskOptions, arguments)
    if options.local and options.ray_address:
        raise InputError("--local runs without a cluster. Leave --ray-address out.")
    address = None
    if options.local:
        task = replace(task, kuberay=None)
    elif not task.kuberay:
        address = clusters.choose_address(task.ray_address)
    storage = locations.choose_storage(task.storage, embedded=not (address or task.kuberay))
    if options.dry_run and not task.kuberay:
        output.print_json({**arguments, "ray_address": address, "storage": storage})
        return 0
    folder = f"{storage}/{segment(arguments['name'])}"
    if options.dry_run:
        _print_ray_job(_job_request(given, task, storage, folder), folder, options.json)
        return 0
    cluster = _choose_cluster(task, address, options)
    project = projects.project_in(given.project_folder)
    if given.is_default_name:
        folder = projects.folder_for_default_name(storage, arguments["name"], project)
    request = _job_request(given, task, storage, folder)
    found = Run.newest(folder, locations.ACCESS)
    state = found.journal.read()
    # This command never records the result as delivered. If it did, `decide` would return it for changed settings.
    this = next_try(request, task, state)
    if not options.new and _is_done(found, this):
        output.remark("This run had finished, so nothing was trained. To train again, add --new.")
    else:
        if options.new or not state.attempts:  # now, before a cluster is started or a running job is stopped
            check_warm_start(request.spec, found.access)
        if options.local:
            output.remark("This runs as one worker in this process, with the packages that are installed here.")
        elif isinstance(cluster, EmbeddedCluster):
            output.remark("No cluster is set (--ray-address), so this runs on an embedded Ray on this machine.")
        elif isinstance(cluster, StaticCluster) and (options.new or not state.attempt or state.attempt.outcome):
            # Not for a live job, which is watched through an outage.
            retry_while_unreachable(cluster.connect().version, locations.ACCESS.outage_timeout)
        if not projects.reserve(folder, project) and given.is_default_name:
            return run(options)  # another project has just taken the name
        if options.new and state.attempts:
            stop_attempt(found, len(state.attempts), [cluster])
            found.journal.append(lambda now: None if now.closed else Closed())
        found = Run(found.uri, Access())
        if options.local:
            found = _train_here(found, request, this, options.json)
        else:
            found = _train(found, cluster, request, this, task.poll_interval or 1)
    print_result(result_of(found), options.json)
    return 0


def _choose_cluster(task: TaskOptions, address: str | None, options: argparse.Namespace) -> ClusterProvider:
    if options.local:
        return clusters.embedded()
    if task.kuberay:
        return clusters.kuberay()
    return clusters.open_cluster(address, options)


def _print_ray_job(request: JobRequest, folder: str, as_json: bool) -> None:
    """Print the RayJob that a first attempt would have."""
    manifest = manifests.ray_job(request, f"{folder}/gen-1", 1, manifests.new_name(request.spec, 1))
    if as_json:
        output.print_json(manifest)
    else:
        output.print_yaml(manifest)


def _job_request(given: settings.Settings, task: TaskOptions, storage: str, run_folder: str) -> JobRequest:
    spec = spec_of(given.arguments)
    excludes = []
    if task.code_dir:
        folder = Path(task.code_dir)
        excludes = names(task.runtime_env.get("excludes"), "excludes")
        if not folder.is_dir():
            raise InputError(f"code_dir {folder} is not a folder.")
        for kept in (Path(storage), Path(run_folder), local_home()):
            if folder in kept.parents:  # runs are not code
                path = kept.relative_to(folder).as_posix()
                escaped = re.sub(r"[][*?\\]", r"\\\g<0>", path)
                excludes.append(f"/{escaped}")
    variables = clusters.storage_variables(spec.uses_s3(storage), task.forward_credentials)
    secrets = partial(_secrets_from_variables, spec)
    start = given.project_folder.absolute()
    return job_request(spec, task, start, storage_variables=variables, read_secrets=secrets, excludes=excludes)


def _secrets_from_variables(spec: Spec) -> dict[str, str]:
    missing = [name for name in spec.secret_env if not os.environ.get(name)]
    if missing:
        raise InputError(
            f"Outside Airflow, secret_env takes each value from the variable of its name. Set {missing[0]}."
        )
    return {name: os.environ[name] for name in spec.secret_env}


def _is_done(run: Run, this: Try) -> bool:
    """Whether the run has a result, and for these very settings."""
    state = run.journal.state
    if state.result is None or this.on_finished == "resume":
        return False
    if decide(state, "gone", replace(this, on_change="fail", may_change=())).action != "refuse":
        return True
    if this.on_change == "restart":
        return False
    raise InputError(
        f"{run.uri} has finished, with other settings than these (`xtrain show` prints them). Add --new to train "
        "from zero, or --with on_finished=resume to go on with it, or give another --name, with "
        "--resume-from-checkpoint to build on its result."
    )


def _train(run: Run, cluster: ClusterProvider, request: JobRequest, this: Try, poll_interval: float) -> Run:
    """Returns the generation that has the result."""
    supervisor = Supervisor(run, cluster, output.remark)

    def wait(watch: Watch) -> None:
        def show_progress() -> None:
            label, done, total = _progress(supervisor.run.journal.state)
            bar.update(task, description=label, completed=done, total=total)

        with output.progress() as bar:
            task = bar.add_task("Training", total=None)
            supervisor.watch(watch).wait(show_progress)

    try:
        supervisor.train(request, this, poll_interval, wait)
    except KeyboardInterrupt:
        lease = supervisor.lease
        if lease:
            output.remark("Stopping the job. Its checkpoints stay, and the same command resumes.")
            supervisor.release()  # first, so that the job ends even after a second Ctrl-C
            impatient = Run(supervisor.run.uri, locations.ACCESS)
            stop_attempt(impatient, lease.attempt, [cluster])
        raise
    return supervisor.run


def _train_here(run: Run, request: JobRequest, this: Try, prints_json: bool) -> Run:
    from ..local.attempt import run_attempt
    from ..local.claim import claim_attempt

    start_masking(request.read_secrets().values())
    run = claim_attempt(run, request, this, output.remark)
    if run.journal.state.result is None:
        job_output = sys.stderr if prints_json else sys.stdout
        with redirect_stdout(job_output):
            run_attempt(run, request, None)
    return run


def _progress(state: State) -> tuple[str, int, int | None]:
    if state.claimed_spec.sweep:
        over = sum(trial.status != "running" for trial in state.trials.values())
        return f"{over} of {len(state.trials)} started trials are over", over, state.claimed_spec.sweep.trial_count()
    kept = state.kept()
    if not kept:
        return "No checkpoint yet", 0, None
    epoch = kept[-1].metrics.get("epoch")
    epochs = state.claimed_spec.config.get("epochs")
    label = f"Step {kept[-1].step} is committed"
    if type(epoch) is int and type(epochs) is int:
        return label, epoch, epochs
    return label, 0, None
