"""One try of a training task, as Airflow runs it: connections, deferral, XComs, signals and Airflow's exceptions."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowTaskTimeout
from airflow.sdk import Asset, BaseOperator, Context

from .. import hooks
from ..aws import storage_variables
from ..launch.assembly import job_request
from ..launch.bundle import Package
from ..launch.jobs import RefusedError
from ..launch.request import JobRequest
from ..launch.supervisor import Supervisor, conclude, give_up
from ..launch.watcher import ExecutionTimeoutError, Watch
from ..lifecycle.catalog import StoredRun
from ..lifecycle.deletion import beyond_count, delete_run
from ..lifecycle.items import find_of_item
from ..links import RayJobLink
from ..run.arguments.location import task_uri
from ..run.arguments.parsing import spec_of
from ..run.arguments.spec import Spec, TaskOptions
from ..run.decisions.decide import Try
from ..run.decisions.result import deliver
from ..run.errors import ConnectionNotFoundError, FencedError, InputError, XTrainError
from ..run.journal.entries import IN_PROCESS
from ..run.journal.folder import Run
from ..run.leases.leases import RELEASED
from ..run.logs import ignoring
from ..run.values import Json, build
from ..stats import TaskStats
from ..task_states import may_be_active, task_state
from ..triggers import XTrainTrigger
from .mapping import item_name_digest, mapped_digests
from .secret_env import read_secrets


class Execution:
    def __init__(
        self,
        operator: BaseOperator,
        context: Context,
        arguments: Callable[[], Json],
        module: Callable[[], Package | None],
    ) -> None:
        self.job_page = ""
        self._operator = operator
        self._context = context
        self._arguments = arguments
        self._module = module
        ti = context["ti"]
        self._ti = ti
        map_index = -1 if ti.map_index is None else ti.map_index
        self._task_key = ti.dag_id, ti.run_id, ti.task_id, map_index
        self._task_path = task_uri("", *self._task_key).split("/", 3)[3]  # without the DAG and its run
        self._clears = ti.max_tries - (operator.retries or 0)
        self._is_last_try = ti.try_number > ti.max_tries
        self._dag_run = str(getattr(context.get("dag_run"), "run_after", ""))
        self._supervisor: Supervisor | None = None
        self._deferred_run: Run | None = None
        self._cluster: hooks.ClusterRef | hooks.KubeRayRef | None = None
        self._active = False

    @property
    def run(self) -> Run | None:
        return self._supervisor.run if self._supervisor else self._deferred_run

    def start(self) -> Json:
        limit = self._operator.execution_timeout
        deadline = None if limit is None else time.time() + limit.total_seconds()
        with self._airflow_errors():
            return self._train(deadline)

    def resume(self, event: Json) -> Json:
        handover = event["handover"]
        watch = Watch.from_json(handover["watch"])
        self.job_page = handover["job_page"]
        self._cluster = hooks.stored_cluster(handover["cluster"])
        with self._airflow_errors():
            run = Run(watch.run_uri, hooks.access(handover["aws_conn_id"]))
            self._deferred_run = run
            trouble = event.get("trouble")
            if trouble:
                in_time = watch.deadline is None or time.time() < watch.deadline
                if event["watched"] and in_time:
                    raise XTrainError(trouble)
                if in_time:  # as under dag.test(), whose triggers cannot see connections in the database
                    self._operator.log.warning("The trigger could not start, so this worker watches: %s", trouble)
                self._supervisor = Supervisor(run, self._cluster.open(), self._log_line, TaskStats.of(self._ti))
                self._supervisor.watch(watch).wait()
            if conclude(run, watch, handover["first_mark"], not self._is_last_try, self._log_line):
                return self._deliver(run)
            return self._train(watch.deadline)

    def on_kill(self) -> None:
        """Airflow sends SIGTERM for a user's action and an eviction alike. An eviction leaves the job to a retry."""
        if not self._active:
            return
        # If Airflow does not answer, the job goes on: the next try attaches, or orphan_timeout ends it.
        with ignoring(Exception):
            state = task_state(*self._task_key, if_unknown="removed")
            if state not in ("running", None):
                self._release()
            elif state == "running" and self._is_last_try:
                self._give_up(XTrainError("its last try was evicted"))
        raise SystemExit(143)  # else execute() would go on

    def _train(self, deadline: float | None) -> Json:
        arguments = self._arguments()
        spec = spec_of(arguments)
        options = build(TaskOptions, arguments)
        cluster = hooks.choose_cluster(options)
        self._cluster = cluster
        is_embedded = isinstance(cluster, hooks.ClusterRef) and bool(cluster.embedded_on)
        storage = hooks.choose_storage(options.storage, is_embedded)
        request = self._job_request(spec, options, storage)
        run = Run.newest(task_uri(storage, *self._task_key), hooks.access(options.aws_conn_id))
        if is_embedded:
            self._check_embedded(run)
        this = self._try(request.spec, request.fingerprint, options, deadline)
        supervisor = Supervisor(run, cluster.open(), self._log_line, TaskStats.of(self._ti))
        self._supervisor = supervisor

        def wait(watch: Watch) -> None:
            self.job_page = supervisor.job_page
            self._publish_run(supervisor.run, options.aws_conn_id)
            self._push(RayJobLink().xcom_key, self.job_page)
            lease = supervisor.lease
            if options.deferrable and lease:
                trigger = XTrainTrigger(
                    watch.to_json(), vars(cluster), options.aws_conn_id, first_mark=lease.number, job_page=self.job_page
                )
                self._operator.defer(trigger=trigger, method_name="execute_complete")
            supervisor.watch(watch).wait()

        poll_interval = options.poll_interval or hooks.setting("poll_interval", 2)
        try:
            supervisor.train(request, this, poll_interval, wait)
        except RefusedError as error:
            has_no_connection = isinstance(cluster, hooks.ClusterRef) and cluster.conn_id is None
            if has_no_connection:  # so the token is missing, perhaps only for now
                raise ConnectionNotFoundError(hooks.DEFAULT_CONN_ID, str(error)) from None
            raise
        if supervisor.lease is None:  # the result was there already, so `wait` did not run
            self._publish_run(supervisor.run, options.aws_conn_id)
        return self._deliver(supervisor.run)

    def _try(self, spec: Spec, fingerprint: str, options: TaskOptions, deadline: float | None) -> Try:
        dag_run = self._context.get("dag_run")
        date = getattr(dag_run, "logical_date", None) or getattr(dag_run, "run_after", None)
        return Try(
            spec=spec,
            fingerprint=fingerprint,
            number=self._ti.try_number,
            clears=self._clears,
            on_change=options.on_change,
            may_change=options.may_change,
            dag_run=self._dag_run,
            deadline=deadline,
            tries_left=not self._is_last_try,
            on_finished=options.on_finished,
            task_path=self._task_path,
            dag_run_id=getattr(dag_run, "run_id", ""),
            run_date=date.timestamp() if isinstance(date, datetime) else None,
            mapped=mapped_digests(self._operator, self._context),
            item_name=item_name_digest(self._operator, self._context),
        )

    def _check_embedded(self, run: Run) -> None:
        last = run.journal.read().attempt
        if last and (last.named_cluster or not _is_here(last.cluster)):
            advice = f"This run began on the cluster at {last.cluster}, so it does not move to the embedded Ray."
            raise ConnectionNotFoundError(hooks.DEFAULT_CONN_ID, advice)
        self._operator.log.warning(
            "The connection %r is not defined, so this job runs on an embedded Ray on this machine. "
            "That is for trying things out: define the connection to use a cluster.",
            hooks.DEFAULT_CONN_ID,
        )

    def _job_request(self, spec: Spec, options: TaskOptions, storage: str) -> JobRequest:
        dag_folder = Path()
        if self._operator.has_dag():
            dag_folder = Path(self._operator.dag.fileloc).parent
        variables = {}
        if options.aws_conn_id or options.forward_credentials or spec.uses_s3(storage):
            variables = storage_variables(options.aws_conn_id, options.forward_credentials)
        function = getattr(self._operator, "python_callable", None)
        return job_request(
            spec,
            options,
            dag_folder,
            storage_variables=variables,
            read_secrets=partial(read_secrets, spec.secret_env),
            module=self._module(),
            label=getattr(function, "__name__", ""),
        )

    def _deliver(self, run: Run) -> Json:
        result = deliver(run, self._ti.try_number, self._clears, self._dag_run)
        self._log_line(f"Training finished. Its latest checkpoint: {result['checkpoint'] or 'none was reported'}")
        for outlet in self._operator.outlets:
            if isinstance(outlet, Asset):
                carried = {key: value for key, value in result.items() if key != "trials"}
                self._context["outlet_events"][outlet].extra.update(carried)
        try:
            self._delete_old_runs(run)
        except XTrainError as error:
            self._operator.log.warning("keep_runs could not delete old runs. The next run tries again: %s", error)
        return result

    def _delete_old_runs(self, run: Run) -> None:
        arguments = self._arguments()
        options = build(TaskOptions, arguments)
        if not options.keep_runs:
            return
        fingerprint = run.journal.state.attempts[-1].fingerprint
        this = self._try(run.journal.state.claimed_spec, fingerprint, options, None)
        for old in beyond_count(find_of_item(run, this).runs(), options.keep_runs):
            if old.uri == run.task_uri:
                continue
            if self._may_yet_be_read(old):
                reason: str | None = "its DAG run has not ended"
            else:
                reason = delete_run(old)
            if reason:
                self._log_line(f"keep_runs leaves {old.uri}: {reason}.")
            else:
                self._log_line(f"Deleted {old.uri}")

    def _may_yet_be_read(self, run: StoredRun) -> bool:
        """Downstream tasks may use a run's checkpoints until its DAG run has ended."""
        state = run.generations[0].journal.state
        if state.deleted or not state.attempts[-1].dag_run_id:
            return False
        return may_be_active(self._ti.dag_id, state.attempts[-1].dag_run_id)

    def _publish_run(self, run: Run, aws_conn_id: str | None) -> None:
        """Tell the Training tab where this task's run is."""
        self._push("xtrain_run", {"run_uri": run.uri, "aws_conn_id": aws_conn_id})

    def _push(self, key: str, value: object) -> None:
        """Push an XCom that only the UI needs, so that a failure does not fail the training."""
        try:
            self._ti.xcom_push(key, value)
        except AirflowTaskTimeout:
            raise
        except Exception as error:
            self._operator.log.warning("Could not store the XCom %r, which Airflow's UI needs: %s", key, error)

    def _log_line(self, line: str) -> None:
        self._operator.log.info("%s", line)

    def _release(self) -> None:
        if self._supervisor:
            self._supervisor.release()
            self._log_line(RELEASED)

    def _give_up(self, error: XTrainError) -> None:
        if self.run and self._cluster:
            give_up(self.run, error, self._cluster.open)

    @contextmanager
    def _airflow_errors(self) -> Iterator[None]:
        """Turn our errors into those that tell Airflow whether to retry."""
        self._active = True
        try:
            yield
        except (AirflowTaskTimeout, ExecutionTimeoutError) as error:
            self._release()
            if self._is_last_try:
                self._give_up(XTrainError("its execution_timeout passed"))
            if self._supervisor:
                self._supervisor.clean_up_after_timeout()
            raise AirflowTaskTimeout(str(error)) from None
        except XTrainError as error:
            permanent = isinstance(error, InputError)
            if not isinstance(error, FencedError) and (permanent or self._is_last_try):
                self._give_up(error)
            if permanent:
                raise AirflowFailException(str(error)) from None
            raise XTrainError(str(error)) from None  # Airflow prints a chain of causes above the message
        finally:
            self._active = False


def _is_here(cluster: str) -> bool:
    return "//127.0.0.1:" in cluster or cluster == IN_PROCESS
