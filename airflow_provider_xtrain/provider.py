"""What Airflow learns of this provider, without importing the rest of it."""

from typing import Any

from . import __version__

_OPTIONS = {
    "storage": (
        "Where runs are kept unless a task says otherwise: s3://bucket/prefix or a shared folder.",
        "string",
        None,
    ),
    "poll_interval": ("Seconds between looks at a running job, unless a task says otherwise.", "float", "2"),
    "outage_timeout": ("Seconds for which a try waits out a silent cluster, job or storage.", "float", "300"),
}

_CONNECTION = {
    "connection-type": "xtrain",
    "hook-class-name": "airflow_provider_xtrain.hooks.XTrainHook",
    "hook-name": "Ray cluster (xtrain)",
    "ui-field-behaviour": {
        "hidden-fields": ["login", "schema"],
        "relabeling": {"host": "Dashboard address", "password": "Token"},
        "placeholders": {"host": "http://ray-head:8265", "password": "The cluster's RAY_AUTH_TOKEN"},
    },
    "conn-fields": {
        "ca_bundle": {
            "label": "CA bundle",
            "description": "A PEM file on Airflow's machines, for a dashboard whose certificate a private CA signed.",
            "schema": {"type": ["string", "null"]},
        },
        "verify_tls": {"label": "Verify TLS", "schema": {"type": ["boolean", "null"], "default": True}},
        "use_ray_auth_header": {
            "label": "Send the token as X-Ray-Authorization",
            "description": "For a proxy that takes the Authorization header for itself.",
            "schema": {"type": ["boolean", "null"], "default": False},
        },
        "proxy_authorization": {
            "label": "Authorization for the proxy",
            "description": "The whole header, such as 'Bearer ...'. Ray's token then goes in X-Ray-Authorization.",
            "schema": {"type": ["string", "null"], "format": "password"},
        },
        "client_cert": {"label": "Client certificate", "schema": {"type": ["string", "null"]}},
        "client_key": {"label": "Client key", "schema": {"type": ["string", "null"]}},
        "browser_address": {
            "label": "Address for links",
            "description": "The dashboard as people's browsers reach it, if that differs.",
            "schema": {"type": ["string", "null"]},
        },
    },
}


def get_provider_info() -> dict[str, Any]:
    options = {
        name: {"description": description, "type": kind, "default": default, "example": None, "version_added": "0.1.0"}
        for name, (description, kind, default) in _OPTIONS.items()
    }
    return {
        "package-name": "airflow-provider-xtrain",
        "name": "xtrain",
        "description": "Run Ray Train and Ray Tune from Airflow. Retry the task, and training resumes.",
        "versions": [__version__],
        "connection-types": [_CONNECTION],
        "extra-links": ["airflow_provider_xtrain.links.RayJobLink"],
        "task-decorators": [{"name": "xtrain", "class-name": "airflow_provider_xtrain.decorators.xtrain_task"}],
        "config": {"xtrain": {"description": "Defaults for training tasks.", "options": options}},
    }
