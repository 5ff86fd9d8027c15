"""Reaching a cluster from the command line, through flags and environment variables."""

import argparse
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ..launch.address import clean_address, has_origin_of
from ..launch.clusters.embedded import EmbeddedCluster
from ..launch.clusters.kuberay import KUBECONFIG_ERRORS, importing_the_extra, own_namespace
from ..launch.clusters.local_ray import ray_is_installed
from ..launch.clusters.shared import SharedCluster
from ..launch.clusters.static import StaticCluster
from ..launch.jobs import Jobs
from ..run.arguments.location import local_home
from ..run.errors import InputError
from ..run.values import Json

if TYPE_CHECKING:
    from ..launch.clusters.kuberay.provider import KubeRayCluster

log = logging.getLogger(__name__)


class CommandLineJobs(Jobs):
    """A Jobs client whose errors name the flags and variables to change, not a connection's fields."""

    advice: ClassVar[Json] = {
        "no token": "Put the cluster's token in RAY_AUTH_TOKEN, or in a file named by --token-file.",
        "wrong token": "The token is wrong: put the cluster's own in RAY_AUTH_TOKEN or in a --token-file.",
        "needless token": "If the cluster runs without token auth, unset RAY_AUTH_TOKEN and drop --token-file.",
        "certificate": "Pass --ca-bundle.",
    }


def add_arguments(
    parser: argparse.ArgumentParser, default: str = "$RAY_ADDRESS, else an embedded Ray on this machine"
) -> None:
    group = parser.add_argument_group("cluster")
    group.add_argument("--ray-address", metavar="ADDRESS", help=f"Ray's dashboard (default: {default})")
    group.add_argument(
        "--token-file",
        metavar="FILE",
        help="a file with the cluster's token (default: $RAY_AUTH_TOKEN, else the file at $RAY_AUTH_TOKEN_PATH)",
    )
    group.add_argument("--ca-bundle", metavar="FILE", help="the PEM file of a private CA that signed the dashboard")


def add_kuberay(parser: argparse.ArgumentParser, purpose: str) -> None:
    what = "a RayCluster's manifest, or settings such as '{image: lm:1.4, namespace: ml}'"
    parser.add_argument("--kuberay", metavar="FILE|SETTINGS", help=f"{purpose}: {what}")


def choose_address(given: str | None) -> str | None:
    """The dashboard's address, or None for the embedded Ray."""
    if given is not None:
        return clean_address(given)
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return clean_address(address, "RAY_ADDRESS") if address else None


def embedded() -> EmbeddedCluster:
    return EmbeddedCluster(local_home() / "ray")


def open_cluster(address: str | None, options: argparse.Namespace) -> SharedCluster:
    if address:
        return StaticCluster(CommandLineJobs(address, _token(options.token_file), options.ca_bundle or True))
    if not ray_is_installed():
        raise InputError("No cluster is set. Pass --ray-address, or install the extra [ray] to train on this machine.")
    return embedded()


def open_recorded_cluster(address: str, options: argparse.Namespace) -> SharedCluster:
    """The cluster at an address read from a run. The environment's token belongs to $RAY_ADDRESS, if that is set."""
    try:
        own_address = choose_address(None)
    except InputError as error:
        log.debug("RAY_ADDRESS names no dashboard: %s", error)
        own_address = None
    if own_address and not options.token_file and not has_origin_of(own_address, address):
        return StaticCluster(CommandLineJobs(address, None, options.ca_bundle or True))
    return open_cluster(address, options)


def kuberay() -> "KubeRayCluster":
    """The cluster that kubectl would use: that of the kubeconfig's current context, else the one this runs in."""
    with importing_the_extra():
        from kubernetes import client, config

        from ..launch.clusters.kuberay.provider import KubeRayCluster

    configuration = client.Configuration()
    file = os.environ.get("KUBECONFIG") or None
    try:
        config.load_kube_config(file, client_configuration=configuration)
        _, current = config.list_kube_config_contexts(file)
        namespace = current["context"].get("namespace", "default")
    except (config.ConfigException, *KUBECONFIG_ERRORS) as error:
        try:
            config.load_incluster_config(client_configuration=configuration)
        except config.ConfigException:
            raise InputError(f"There is no usable kubeconfig. Set KUBECONFIG. {error}") from None
        log.debug("The pod's own identity is used, as the kubeconfig gave a %s.", type(error).__name__)
        namespace = own_namespace()
    return KubeRayCluster(client.ApiClient(configuration), namespace)


def _token(file: str | None) -> str | None:
    token = "" if file else os.environ.get("RAY_AUTH_TOKEN", "").strip()
    file = file or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if file and not token:
        try:
            token = Path(file).expanduser().read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InputError(f"Cannot read the token file {file}: {error.strerror}.") from None
        if not token:
            raise InputError(f"The token file {file} is empty.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("The token must be one line of ASCII text. Copy the cluster's RAY_AUTH_TOKEN again.")
    return token or None


def storage_variables(uses_s3: bool, forward_credentials: bool) -> dict[str, str]:
    """The job's environment variables for S3."""
    if not uses_s3 and not forward_credentials:
        return {}
    from ..launch.s3_settings import S3Settings

    settings = S3Settings.from_environment()
    if forward_credentials and settings.session.get_credentials() is None:
        raise InputError("There are no AWS credentials to forward. Set the AWS_* variables or AWS_PROFILE.")
    variables = settings.endpoint_variables()
    if forward_credentials:
        variables |= settings.keys()
    return variables
