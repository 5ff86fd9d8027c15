"""The manual's IAM policy, enforced by SeaweedFS."""

import io
import json
import os
import re

import pytest

from airflow_provider_xtrain import XTrainOperator, hooks
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.run.journal.entries import Finished
from airflow_provider_xtrain.run.journal.folder import Run
from tests.support.docs import ROOT
from tests.support.fake_kubernetes import FakeKubernetes
from tests.support.s3 import S3Server, find_weed
from tests.unit.test_operator import Instance, defer

pytestmark = pytest.mark.skipif(not find_weed(), reason="moto's server enforces no policy")

STORAGE = "s3://training/runs"


def policy_of_the_manual():
    section = (ROOT / "docs/deployment.md").read_text().partition("## IAM policy")[2]
    return json.loads(re.search(r"```json\n(.*?)```", section, re.DOTALL)[1])


def for_seaweedfs(policy):
    """The same grants. SeaweedFS 4.18 checks lists, multipart uploads and bulk deletes under other names than AWS."""
    listing, objects = policy["Statement"]
    bucket, prefix = listing["Resource"], objects["Resource"]
    listing["Resource"] = [bucket, prefix]
    if "s3:PutObject" in objects["Action"]:
        objects["Action"] += ["s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"]
    if "s3:DeleteObject" in objects["Action"]:
        policy["Statement"].append({"Effect": "Allow", "Action": "s3:DeleteObject", "Resource": bucket})
    return policy


def identity(name, access_key, secret_key, **rights):
    return {"name": name, "credentials": [{"accessKey": access_key, "secretKey": secret_key}], **rights}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    admin = identity("admin", os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"], actions=["Admin"])
    limited = identity("limited", "limited", "limited-secret", policyNames=["manual"])
    manual = {"name": "manual", "document": for_seaweedfs(policy_of_the_manual())}
    folder = tmp_path_factory.mktemp("iam")
    (folder / "identities.json").write_text(json.dumps({"identities": [admin, limited]}))
    (folder / "iam.json").write_text(json.dumps({"policy": {"defaultEffect": "Deny"}, "policies": [manual]}))
    with S3Server(folder, [f"-s3.config={folder}/identities.json", f"-s3.iam.config={folder}/iam.json"]) as server:
        server.client.create_bucket(Bucket="training")
        yield server


@pytest.fixture
def access(server, monkeypatch):
    """That of the connection `limited`, which has the policy and nothing else."""
    extra = {"endpoint_url": server.endpoint, "region_name": "us-east-1"}
    connection = {"conn_type": "aws", "login": "limited", "password": "limited-secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_LIMITED", json.dumps(connection))
    return hooks.access("limited", outage_timeout=5)


def test_the_policy_allows_no_write_outside_the_storage(access):
    with pytest.raises(InputError, match="s3:PutObject"):
        access.open("s3://training/other").write("file", b"")


def test_the_policy_allows_every_request_for_a_checkpoint(access):
    store, size = access.open(f"{STORAGE}/files"), 9 << 20
    store.check_create_once()
    store.upload("checkpoint/model", lambda: io.BytesIO(bytes(size)), size)
    store.copy("checkpoint/model", "copy", size)
    assert store.read_range("copy", 0, 1) == (b"\0", size)
    assert store.read("absent") is None

    store.delete("checkpoint")
    store.delete_file("copy")
    assert list(store.files()) == [".create-once"]


def test_a_kuberay_task_leaves_neither_code_nor_secrets_in_the_storage(access, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_HUB", "a-secret")
    task = XTrainOperator(
        task_id="train",
        entrypoint="a:b",
        storage=STORAGE,
        aws_conn_id="limited",
        kuberay={"image": "lm:1"},
        secret_env={"HUB": {"variable": "hub"}},
    )

    def temporary_files():
        return [name for name in run.store.files() if "/packages/" in name or "/secrets/" in name]

    with FakeKubernetes() as kubernetes:
        monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", kubernetes.connection())
        run = Run(defer(task, Instance()).trigger.serialize()[1]["watch"]["run_uri"], access)
        assert len(temporary_files()) == 2

        run.journal.append_as(1, lambda _: Finished({"checkpoint": None}))
        task.execute({"ti": Instance(try_number=2)})
    assert temporary_files() == []
