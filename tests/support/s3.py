"""A real S3 server on loopback: SeaweedFS, or moto's where that is absent."""

import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.config import Config

from airflow_provider_xtrain.launch.clusters.processes import Service, free_ports
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.store.s3_client import CLIENT_CONFIG


def find_tool(name):
    return shutil.which(name, path=os.pathsep.join([str(Path(__file__).parents[2] / ".tools/bin"), os.environ["PATH"]]))


def find_weed():
    return find_tool("weed")


def client_for(endpoint, config=CLIENT_CONFIG):
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


class S3Server:
    bucket = "runs"

    def __init__(self, folder, options=()):
        """`options` are for SeaweedFS."""
        self._options = options
        self._folder = folder
        self._ports = free_ports(8)
        self.port = self._ports[0]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.client = client_for(self.endpoint)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.service.stop(grace=0)

    def access(self, outage_timeout=30):
        return Access(lambda: self.client, outage_timeout)

    def start(self):
        self.service = Service(self._command(), os.environ, self._folder / "s3.log")
        try:
            self.service.wait_until(self._works)
        except BaseException:
            self.service.stop(grace=0)
            raise

    def _command(self):
        weed = find_weed()
        if not weed:
            return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        return [
            *(weed, "server", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"),
            *(f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)),
            *("-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=200"),
            *self._options,
        ]

    def _works(self):
        with suppress(Exception), socket.create_connection(("127.0.0.1", self.port), timeout=1):
            client = client_for(self.endpoint, Config(retries={"total_max_attempts": 1}, read_timeout=10))
            with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=self.bucket)
            return client.put_object(Bucket=self.bucket, Key="ready", Body=b"yes")
        return False
