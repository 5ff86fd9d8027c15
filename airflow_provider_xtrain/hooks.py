"""Finds a task's cluster and storage in Airflow's connections and configuration."""

from __future__ import annotations

import logging
import socket
from dataclasses import dataclass
from typing import ClassVar

from airflow.providers.common.compat.sdk import AirflowException, AirflowNotFoundException, conf
from airflow.sdk import BaseHook, Connection
from airflow.sdk.log import mask_secret
from yaml import YAMLError

from .aws import s3_access
from .launch.address import clean_address, has_origin_of
from .launch.clusters import ClusterProvider
from .launch.clusters.embedded import EmbeddedCluster
from .launch.clusters.kuberay import KUBECONFIG_ERRORS, importing_the_extra, own_namespace
from .launch.clusters.local_ray import ray_is_installed
from .launch.clusters.static import StaticCluster
from .launch.jobs import Jobs
from .run.arguments.checks import flag, number
from .run.arguments.location import clean_uri, local_home
from .run.arguments.spec import TaskOptions
from .run.errors import ConnectionNotFoundError, InputError, XTrainError
from .run.ray_versions import check_ray_version
from .run.store import Access
from .run.values import Json, build

log = logging.getLogger(__name__)

DEFAULT_CONN_ID = "xtrain_default"


class XTrainHook(BaseHook):
    """A connection to a Ray cluster's dashboard."""

    conn_name_attr = "ray_conn_id"
    default_conn_name = DEFAULT_CONN_ID
    conn_type = "xtrain"
    hook_name = "Ray cluster (xtrain)"

    def __init__(self, ray_conn_id: str = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.ray_conn_id = ray_conn_id

    def get_conn(self) -> Jobs:
        return _jobs(self.get_connection(self.ray_conn_id), address=None)

    def test_connection(self) -> tuple[bool, str]:
        try:
            jobs = self.get_conn()
            version = jobs.version()["ray_version"]
            warning = check_ray_version(version)
            jobs.find("xtrain-connection-test")  # the version may be open to all; this needs the token
        except XTrainError as error:
            return False, str(error)
        return True, f"Ray {version} answers at {jobs.address}. {warning or ''}".strip()


@dataclass(frozen=True)
class ClusterRef:
    """Names a cluster without its secrets, so that a trigger can find it again."""

    conn_id: str | None = None
    address: str | None = None
    embedded_on: str | None = None

    @classmethod
    def choose(cls, conn_id: str | None, address: str | None) -> ClusterRef:
        conn_id = conn_id or DEFAULT_CONN_ID
        if address is not None:
            address = clean_address(address)
        try:
            BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            log.debug("The connection %r was not found.", conn_id)
            if conn_id == DEFAULT_CONN_ID and address:
                return cls(address=address)
            if conn_id == DEFAULT_CONN_ID and ray_is_installed():
                return cls(embedded_on=socket.gethostname())
            raise ConnectionNotFoundError(
                conn_id,
                "It must be of type 'xtrain', with the Ray dashboard's address. To train on this machine instead, "
                "leave ray_conn_id unset and install the extra [ray].",
            ) from None
        return cls(conn_id, address)

    def open(self) -> ClusterProvider:
        if self.conn_id:
            try:
                return StaticCluster(_jobs(BaseHook.get_connection(self.conn_id), self.address))
            except AirflowNotFoundException:
                raise ConnectionNotFoundError(self.conn_id, "It was found a moment ago.") from None
        if self.address:
            return StaticCluster(Jobs(self.address))
        return EmbeddedCluster(local_home() / "ray", self.embedded_on)


@dataclass(frozen=True)
class KubeRayRef:
    """Names the Kubernetes cluster in which each attempt gets a Ray cluster."""

    kubernetes_conn_id: str

    def open(self) -> ClusterProvider:
        with importing_the_extra():
            from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
            from kubernetes.client import Configuration
            from kubernetes.config import ConfigException

            from .launch.clusters.kuberay.provider import KubeRayCluster

        hook = KubernetesHook(self.kubernetes_conn_id)
        try:
            # Without one, the hook loads into a global that all of a triggerer's tasks share. With `in_cluster`,
            # it fills only that global.
            if not any(value for key, value in hook.conn_extras.items() if key.endswith("in_cluster")):
                hook.client_configuration = Configuration()
            api = hook.get_conn()
        except AirflowNotFoundException:
            raise ConnectionNotFoundError(self.kubernetes_conn_id, "It must be of type 'kubernetes'.") from None
        except (AirflowException, ConfigException, *KUBECONFIG_ERRORS) as error:
            if self.kubernetes_conn_id == hook.default_conn_name and not hook.conn_extras:
                advice = "Define it, or run Airflow inside the Kubernetes cluster."
                raise ConnectionNotFoundError(self.kubernetes_conn_id, advice) from None
            said = "it is not valid YAML" if isinstance(error, YAMLError) else error  # that error quotes its secrets
            raise InputError(f"The connection {self.kubernetes_conn_id!r} has no usable kubeconfig: {said}") from None
        namespace = hook.get_namespace()
        if not namespace:
            namespace = own_namespace() if hook.is_in_cluster else "default"
        return KubeRayCluster(api, namespace)


def choose_cluster(options: TaskOptions) -> ClusterRef | KubeRayRef:
    if options.kuberay:
        return KubeRayRef(options.kubernetes_conn_id or "kubernetes_default")
    return ClusterRef.choose(options.ray_conn_id, options.ray_address)


def stored_cluster(fields: Json) -> ClusterRef | KubeRayRef:
    """The reference whose `vars` a deferred task has stored."""
    if "kubernetes_conn_id" in fields:
        return build(KubeRayRef, fields)
    return build(ClusterRef, fields)


class _JobsWithoutSecrets(Jobs):
    """The client for a `ray_address` that is not the connection's own address."""

    advice: ClassVar[Json] = {
        **Jobs.advice,
        "no token": "The connection's token was stored for another address, so it is not sent to ray_address. Name a "
        "connection in ray_conn_id that has this cluster's token, with this address or with none.",
    }


def _jobs(connection: Connection, address: str | None) -> Jobs:
    extra = connection.extra_dejson
    verifies = extra.get("verify_tls") is None or flag(extra["verify_tls"], "verify_tls")
    verify = verifies and (extra.get("ca_bundle") or True)
    page = ""
    if address is None:
        address = clean_address(_host(connection), f"The host of connection {connection.conn_id!r}", connection.port)
        page = extra.get("browser_address") or ""
    elif not _has_secrets_for(connection, address):
        return _JobsWithoutSecrets(address, verify=verify)
    mask_secret(extra.get("proxy_authorization") or "")
    return Jobs(
        address,
        connection.password,
        verify,
        page,
        proxy_authorization=extra.get("proxy_authorization"),
        use_ray_auth_header=flag(extra.get("use_ray_auth_header") or False, "use_ray_auth_header"),
        client_cert=extra.get("client_cert"),
        client_key=extra.get("client_key") or None,
    )


def _has_secrets_for(connection: Connection, address: str) -> bool:
    """A connection with no host is for the `ray_address` of the tasks that name it. No task names the default one."""
    if not (connection.host or "").strip():
        return connection.conn_id != DEFAULT_CONN_ID
    return has_origin_of(_host(connection), address, connection.port)


def _host(connection: Connection) -> str:
    """Airflow takes a connection given as a URI apart: its scheme becomes the type, and its path the schema."""
    host = (connection.host or "").strip()
    schema = connection.schema or ""
    schemes = [name for name in (schema, connection.conn_type) if name in ("http", "https")]
    if schemes and "://" not in host:
        host = f"{schemes[0]}://{host}"
    if schema in ("", "http", "https"):
        return host
    return f"{host.rstrip('/')}/{schema}"


def setting(name: str, fallback: float) -> float:
    return number(conf.get("xtrain", name, fallback=None) or fallback, f"[xtrain] {name} in Airflow's configuration")


def choose_storage(given: str | None, embedded: bool) -> str:
    storage = given or conf.get("xtrain", "storage", fallback=None)
    if storage:
        return clean_uri(storage)
    if embedded:
        return str(local_home() / "runs")
    raise InputError(
        "No storage is set. Pass storage='s3://bucket/prefix', or set `storage` in the [xtrain] section of "
        "Airflow's configuration. The cluster must be able to reach it."
    )


def access(aws_conn_id: str | None, outage_timeout: float | None = None, team: str | None = None) -> Access:
    if outage_timeout is None:
        outage_timeout = setting("outage_timeout", 300)
    return s3_access(aws_conn_id, outage_timeout, team)
