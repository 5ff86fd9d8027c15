"""One try of a training task, from Airflow's side: launch, watch or defer, and hand back what came of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowTaskTimeout
from airflow.sdk import Asset, BaseOperator

from .. import hooks
from ..checkpoint.reader import CheckpointRef
from ..launch.bundle import Package, code_package
from ..launch.launcher import Launcher
from ..launch.request import JobRequest
from ..launch.watcher import ExecutionTimeoutError, Watch, Watcher
from ..links import RayJobLink
from ..run.arguments import spec_of
from ..run.decide import Try
from ..run.errors import FencedError, InputError, XTrainError
from ..run.folder import Run
from ..run.leases import WatcherLease
from ..run.location import task_uri
from ..run.result import deliver, failure_of, record_giving_up, stopped_for_earlier_try
from ..run.values import Json, build
from ..triggers import XTrainTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context


@dataclass(frozen=True)
class Handover:
    """What a try must remember while it is deferred."""

    watch: Json
    cluster: Json
    aws_conn_id: str | None
    first_mark: int
    job_page: str


class Execution:
    def __init__(
        self,
        operator: BaseOperator,
        context: Context,
        arguments: Callable[[], Json],
        module: Callable[[], Package | None],
    ) -> None:
        self.job_page = ""
        self._arguments = arguments
        self._module = module
        self._operator = operator
        self._context = context
        self._ti = context["ti"]
        self._clears = self._ti.max_tries - (operator.retries or 0)
        self._is_last_try = self._ti.try_number > self._ti.max_tries
        self._dag_run = str(getattr(context.get("dag_run"), "run_after", ""))
        self._launcher: Launcher | None = None
        self._watcher: Watcher | None = None
        self._run: Run | None = None
        self._active = False

    def start(self) -> Json:
        limit = self._operator.execution_timeout
        with self._airflow_errors():
            return self._launch(None if limit is None else time.time() + limit.total_seconds())

    def resume(self, event: Json) -> Json:
        handover = build(Handover, event["handover"])
        watch = build(Watch, handover.watch)
        self.job_page = handover.job_page
        with self._airflow_errors():
            self._run = run = Run(watch.run_uri, hooks.access(handover.aws_conn_id))
            if trouble := event.get("trouble"):
                in_time = watch.deadline is None or time.time() < watch.deadline
                if event["watched"] and in_time:
                    raise XTrainError(trouble)
                if in_time:  # as under dag.test(), whose triggers cannot see connections in the database
                    self._operator.log.warning("The trigger could not start, so this worker watches: %s", trouble)
                self._wait(run, handover, mark=None)
            return self._conclude(run, handover)

    def on_kill(self) -> None:
        """Airflow sends SIGTERM for a user's action and an eviction alike. An eviction leaves the job to a retry."""
        if not self._active:
            return
        ti = self._ti
        with suppress(Exception):  # when in doubt the job goes on: the next try attaches, or orphan_timeout ends it
            states = ti.get_task_states(
                dag_id=ti.dag_id, map_index=ti.map_index, task_ids=[ti.task_id], run_ids=[ti.run_id]
            )
            if "running" not in states.get(ti.run_id, {}).values():
                self._release()
            elif self._is_last_try:
                self._give_up(XTrainError("its last try was evicted"))
        raise SystemExit(143)  # else execute() would go on

    def _launch(self, deadline: float | None) -> Json:
        operator, ti = self._operator, self._ti
        arguments = self._arguments()
        cluster = hooks.ClusterRef.choose(arguments["ray_conn_id"], arguments["ray_address"])
        storage = hooks.choose_storage(arguments["storage"], embedded=bool(cluster.embedded_on))
        if cluster.embedded_on:
            operator.log.warning(
                "The connection %r is not defined, so this job runs on an embedded Ray on this machine. "
                "That is for trying things out: define the connection to use a cluster.",
                hooks.DEFAULT_CONN_ID,
            )
        order = self._order(arguments, storage)
        access = hooks.access(arguments["aws_conn_id"])
        map_index = -1 if ti.map_index is None else ti.map_index
        run = Run.newest(task_uri(storage, ti.dag_id, ti.run_id, ti.task_id, map_index), access)
        if order.spec.resume_from_checkpoint and not run.journal.read().attempts:
            CheckpointRef.find(order.spec.resume_from_checkpoint, access)  # a wrong URI must not become part of the run
        this = Try(
            order.spec,
            order.fingerprint,
            ti.try_number,
            self._clears,
            arguments["on_change"],
            arguments["may_change"],
            self._dag_run,
        )
        opened = cluster.open()
        self._launcher = launcher = Launcher(run, opened, order, this, deadline)
        attempt = launcher.launch(self._tell)
        self._publish_run(launcher.run, arguments["aws_conn_id"])
        if attempt is None or launcher.mark is None:
            return self._deliver(launcher.run)

        with suppress(XTrainError):
            self.job_page = opened.connect().page(attempt.job_id)
        ti.xcom_push(RayJobLink().xcom_key, self.job_page)
        self._tell(f"Attempt {attempt.number} is Ray job {self.job_page}")
        self._tell(f"The run is kept in {launcher.run.uri}")
        interval = arguments["poll_interval"] or hooks.setting("poll_interval", 2)
        watch = Watch(launcher.run.uri, attempt.number, interval, access.patience, deadline)
        handover = Handover(vars(watch), vars(cluster), arguments["aws_conn_id"], launcher.mark.number, self.job_page)
        if arguments["deferrable"]:
            operator.defer(trigger=XTrainTrigger(**vars(handover)), method_name="execute_complete")
        self._wait(launcher.run, handover, launcher.mark)
        return self._conclude(launcher.run, handover)

    def _order(self, arguments: Json, storage: str) -> JobRequest:
        spec = spec_of(arguments)
        code = None
        if arguments["code_dir"]:
            folder = Path(self._operator.dag.fileloc).parent / Path(arguments["code_dir"].strip()).expanduser()
            code = code_package(folder, arguments["runtime_env"].get("excludes", ()))
        variables = {}
        if arguments["aws_conn_id"] or arguments["forward_credentials"] or spec.uses_s3(storage):
            variables = hooks.storage_variables(arguments["aws_conn_id"], arguments["forward_credentials"])
        return JobRequest(spec, code, self._module(), arguments["runtime_env"], variables)

    def _wait(self, run: Run, handover: Handover, mark: WatcherLease | None) -> None:
        cluster = build(hooks.ClusterRef, handover.cluster).open()
        self._watcher = Watcher(build(Watch, handover.watch), run, cluster, self._tell, mark)
        self._watcher.wait()

    def _conclude(self, run: Run, handover: Handover) -> Json:
        state, watch = run.journal.read(), build(Watch, handover.watch)
        if state.result is not None and len(state.attempts) == watch.attempt:
            return self._deliver(run)
        if stopped_for_earlier_try(state, watch.attempt, handover.first_mark):
            self._watcher = None
            return self._launch(watch.deadline)
        raise failure_of(state, watch.attempt)

    def _deliver(self, run: Run) -> Json:
        result = deliver(run, self._ti.try_number, self._clears, self._dag_run)
        self._tell(f"Training finished. Its latest checkpoint: {result['checkpoint'] or 'none was reported'}")
        for outlet in self._operator.outlets:
            if isinstance(outlet, Asset):
                carried = {key: value for key, value in result.items() if key != "trials"}
                self._context["outlet_events"][outlet].extra.update(carried)
        return result

    def _publish_run(self, run: Run, aws_conn_id: str | None) -> None:
        """Tell the Training tab where this task's run is."""
        self._ti.xcom_push("xtrain_run", {"run_uri": run.uri, "aws_conn_id": aws_conn_id})

    def _tell(self, line: str) -> None:
        self._operator.log.info("%s", line)

    def _release(self) -> None:
        if (holder := self._watcher or self._launcher) and holder.mark:
            with suppress(XTrainError):  # the job knows the deadline too
                holder.mark.release()

    def _give_up(self, error: XTrainError) -> None:
        """No try follows: tell the sensors, and let go of a job that may still run."""
        run = self._launcher.run if self._launcher else self._run
        with suppress(XTrainError):
            if run and (attempts := len(run.journal.read().attempts)):
                if run.journal.state.is_live(attempts):
                    WatcherLease(run.store, attempts).release()
                record_giving_up(run, attempts, error)

    @contextmanager
    def _airflow_errors(self) -> Iterator[None]:
        self._active = True
        try:
            yield
        except (AirflowTaskTimeout, ExecutionTimeoutError) as error:
            self._release()
            if self._is_last_try:
                self._give_up(XTrainError("its execution_timeout passed"))
            raise AirflowTaskTimeout(str(error)) from None
        except XTrainError as error:
            hopeless = isinstance(error, InputError)
            if not isinstance(error, FencedError) and (hopeless or self._is_last_try):
                self._give_up(error)
            if hopeless:
                raise AirflowFailException(str(error)) from None
            raise XTrainError(str(error)) from None  # Airflow prints a chain of causes above the message
        finally:
            self._active = False
