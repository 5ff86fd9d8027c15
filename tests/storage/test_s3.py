"""The store and the journal on a real S3 server, behind a proxy that breaks."""

import hashlib
import io
import json
import os
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from botocore.config import Config
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_xtrain import download_checkpoint, hooks
from airflow_provider_xtrain.aws import storage_variables
from airflow_provider_xtrain.checkpoint.ref import CheckpointRef
from airflow_provider_xtrain.checkpoint.writer import upload
from airflow_provider_xtrain.run.errors import CredentialsError, DamagedCheckpointError, InputError, StorageError
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.journal.journal import entry_key
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.store.s3_client import CLIENT_CONFIG, default_client
from airflow_provider_xtrain.runtime.data.files import filesystem_of, list_files, path_of
from tests.support.contracts import StorageContract, check_history, work
from tests.support.proxy import Proxy
from tests.support.s3 import client_for

LARGE = 9 << 20  # more than one part


class TestS3(StorageContract):
    @pytest.fixture
    def uri(self, s3_uri):
        return s3_uri

    @pytest.fixture
    def access(self, s3):
        return s3.access()


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def pauses(monkeypatch):
    """The store's pauses take no time. Each runs the next function in this list, if there is one."""
    actions = []

    class Time:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            if actions:
                actions.pop(0)()

    monkeypatch.setattr("airflow_provider_xtrain.run.retry.time", Time())
    return actions


@pytest.fixture
def shaky(proxy, pauses):
    """Access through the proxy, with every retry left to the store."""
    client = client_for(proxy.endpoint, CLIENT_CONFIG.merge(Config(retries={"total_max_attempts": 1})))
    return Access(lambda: client, outage_timeout=300)


def files_of(**contents):
    return {name: (lambda data=data: io.BytesIO(data), len(data)) for name, data in contents.items()}


@pytest.mark.parametrize("kind", ["reset", "throttle", "conflict", "lose_reply", "not_found"])
def test_the_journal_comes_through_faults_with_each_entry_once(s3, s3_uri, proxy, shaky, kind):
    faults = [proxy.fail(kind, 2, path=path) for path in ("list-type", "000002.json", "000003.json")]
    faults.append(proxy.fail(kind, 2, "PUT", "000001.json"))
    acknowledged = []
    work(Run(s3_uri, shaky), 3, acknowledged)
    assert [fault.hits for fault in faults] == [2] * 4
    assert len(check_history(s3_uri, s3.access(), acknowledged)) == 1 + len(acknowledged) == 4


def test_a_minutes_outage_is_waited_out(s3_uri, proxy, shaky, pauses):
    proxy.down()
    pauses.extend([*[lambda: None] * 30, proxy.up])  # pauses of 2.5 s or more, after the first five
    shaky.open(s3_uri).write("file", b"data")
    assert (pauses, shaky.open(s3_uri).read("file")) == ([], b"data")


def test_an_outage_beyond_the_timeout_is_an_error_that_a_retry_may_fix(s3_uri, proxy, shaky):
    with proxy.outage(), pytest.raises(StorageError, match="did not answer"):
        shaky.open(s3_uri).read("file")


@pytest.mark.parametrize("kind", ["reset", "lose_reply", "cut_reply", "not_found"])
@pytest.mark.parametrize("size", [1000, LARGE])
def test_a_transfer_that_breaks_does_not_pass_for_damage(s3_uri, proxy, shaky, tmp_path, kind, size):
    data = random.Random(0).randbytes(size)
    faults = [proxy.fail(kind, 1, "PUT"), proxy.fail(kind, 2, "GET")]
    manifest = upload(shaky.open(s3_uri), "c", files_of(model=data))
    assert manifest == {"model": {"size": size, "sha256": hashlib.sha256(data).hexdigest()}}
    CheckpointRef(f"{s3_uri}/c", manifest).download(shaky, tmp_path)
    assert (tmp_path / "model").read_bytes() == data
    assert [fault.hits for fault in faults] == [1, 2]


@pytest.mark.parametrize(("now", "complaint"), [(None, "is missing"), (b"da", "2 bytes, not 4"), (b"date", "altered")])
def test_damage_is_found(s3, s3_uri, now, complaint):
    store = s3.access().open(s3_uri)
    manifest = upload(store, "c", files_of(model=b"data"))
    store.write("c/model", now) if now else store.delete("c")
    with pytest.raises(DamagedCheckpointError, match=complaint):
        CheckpointRef(f"{s3_uri}/c", manifest).download(s3.access(), None)


def test_more_than_a_thousand_entries_and_files_are_all_seen(s3, s3_uri):
    store, count = s3.access().open(s3_uri), 1005
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.write(entry_key(number), b""), range(1, count + 1)))
    assert len(store.names("journal")) == len(CheckpointRef.find(f"{s3_uri}/journal", s3.access()).files) == count
    store.delete("journal")
    assert store.files() == {}


def test_a_store_that_ignores_conditional_writes_is_refused(s3_uri, proxy, shaky):
    proxy.ignores_conditions = True
    with pytest.raises(InputError, match="ignores conditional writes"):
        shaky.open(s3_uri).check_create_once()


def test_lost_replies_do_not_get_a_valid_store_refused(s3_uri, proxy, shaky):
    proxy.fail("lose_reply", 2, "PUT")
    shaky.open(s3_uri).check_create_once()
    assert shaky.open(s3_uri).read(".create-once") == b"first"


def test_a_missing_bucket_is_bad_input(s3):
    with pytest.raises(InputError, match="'absent' does not exist"):
        Run.newest("s3://absent/runs", s3.access())


def test_an_endpoint_set_only_in_the_connection_serves_both_sides(s3, s3_uri, monkeypatch, tmp_path):
    keys = {"login": os.environ["AWS_ACCESS_KEY_ID"], "password": os.environ["AWS_SECRET_ACCESS_KEY"]}
    connection = {"conn_type": "aws", **keys, "extra": {"endpoint_url": s3.endpoint, "region_name": "us-east-1"}}
    monkeypatch.setenv("AIRFLOW_CONN_OWN_S3", json.dumps(connection))
    monkeypatch.setattr("airflow_provider_xtrain.aws._known", {})
    hooks.access("own_s3", outage_timeout=0).open(s3_uri).write("c/model", b"data")
    assert (download_checkpoint(f"{s3_uri}/c", tmp_path, aws_conn_id="own_s3") / "model").read_bytes() == b"data"
    variables = storage_variables("own_s3", forward_credentials=False)
    assert variables["AWS_ENDPOINT_URL_S3"] == s3.endpoint
    assert keys["password"] not in variables.values()
    assert keys["password"] in storage_variables("own_s3", forward_credentials=True).values()

    monkeypatch.delenv("AIRFLOW_CONN_OWN_S3")  # as when Airflow's API is away at the time of a renewal
    monkeypatch.setattr("airflow_provider_xtrain.aws._CONNECTION_LIFE", 0)
    assert hooks.access("own_s3", outage_timeout=0).open(s3_uri).read("c/model") == b"data"


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_part_that_fails_is_retried_alone(s3_uri, proxy, shaky, method):
    data, store = random.Random(0).randbytes(2 * LARGE), shaky.open(s3_uri)
    ref, proxy.seen = CheckpointRef(f"{s3_uri}/c", upload(store, "c", files_of(model=data))), []
    if method == "PUT":
        fault = proxy.fail("throttle", 3, "PUT", "partNumber=2")
        assert upload(store, "c", files_of(model=data)) == ref.files
        assert len(proxy.seen) == 1 + 3 + 1 + 3  # its start, parts and end
    else:
        fault = proxy.fail("throttle", 3, "GET")
        ref.download(shaky, None)
        assert len(proxy.seen) == 3 + 3
    assert fault.hits == 3


def test_a_denied_request_names_its_permission(s3_uri, proxy, shaky):
    fault = proxy.fail("denied")
    with pytest.raises(InputError, match="s3:PutObject"):
        shaky.open(s3_uri).upload("model", lambda: io.BytesIO(bytes(LARGE)), LARGE)
    with pytest.raises(InputError, match="s3:ListBucket"):
        shaky.open(s3_uri).names()
    assert fault.hits == 2


@pytest.mark.parametrize("kind", ["kms", "expired"])
def test_throttling_with_a_400_and_keys_that_are_being_renewed_are_waited_out(s3_uri, proxy, shaky, kind):
    fault = proxy.fail(kind, 5)
    shaky.open(s3_uri).write("file", b"data")
    assert (fault.hits, shaky.open(s3_uri).read("file")) == (5, b"data")


def test_expired_keys_in_the_environment_are_named_at_once(s3_uri, proxy, shaky, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    fault = proxy.fail("expired")
    with pytest.raises(CredentialsError, match="have expired"):
        shaky.open(s3_uri).read("file")
    assert fault.hits == 1


@pytest.fixture
def own_default_client():
    default_client.cache_clear()
    yield
    default_client.cache_clear()


def test_credentials_that_are_missing_for_a_moment_are_waited_for(s3, s3_uri, pauses, monkeypatch, own_default_client):
    key = os.environ["AWS_ACCESS_KEY_ID"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    pauses.extend([lambda: None, lambda: monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)])
    Access().open(s3_uri).write("file", b"data")
    assert (pauses, s3.access().open(s3_uri).read("file")) == ([], b"data")


def test_both_sides_obey_the_connections_options(s3_uri, proxy, monkeypatch, tmp_path, caplog, own_default_client):
    bundle = tmp_path / "ca.pem"
    bundle.write_text("-----BEGIN CERTIFICATE-----\n")
    extra = {
        "endpoint_url": proxy.endpoint,
        "aws_session_token": "temporary",
        "verify": str(bundle),
        "config_kwargs": {"s3": {"addressing_style": "path"}, "request_checksum_calculation": "when_required"},
        "service_config": {"s3": {"ServerSideEncryption": "AES256"}},
    }
    monkeypatch.setenv(
        "AIRFLOW_CONN_STRICT", json.dumps({"conn_type": "aws", "login": "a", "password": "b", "extra": extra})
    )
    for name, value in storage_variables("strict", forward_credentials=True).items():
        monkeypatch.setenv(name, value)
    assert "temporary, and a job cannot renew them" in caplog.text
    bundle.unlink()

    proxy.seen, _ = [], proxy.fail("denied")
    for access in (hooks.access("strict"), Access()):
        for size in (1, LARGE):
            with pytest.raises(InputError):
                access.open(s3_uri).upload("model", lambda size=size: io.BytesIO(bytes(size)), size)
    sent = [(headers["x-amz-server-side-encryption"], headers["x-amz-checksum-crc32"]) for _, _, headers in proxy.seen]
    assert sent == [("AES256", None)] * 4
    assert [headers["Expect"] for _, _, headers in proxy.seen] == [None] * 4  # a small file takes one round trip
    assert default_client().meta.config.s3["addressing_style"] == "path"
    assert Path(default_client()._endpoint.http_session._verify).read_text().startswith("-----BEGIN")


def test_a_versioned_bucket_is_told_from_a_plain_one(s3, s3_uri):
    s3.client.create_bucket(Bucket="versioned")
    s3.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    assert [s3.access().open(uri).keeps_old_versions() for uri in (s3_uri, "s3://versioned/runs")] == [False, True]


def test_an_s3_express_bucket_is_refused_by_name(s3):
    with pytest.raises(InputError, match="S3 Express"):
        s3.access().open("s3://runs--use1-az4--x-s3/ml").names("journal", after="000000.json")


@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("a1 %3A#?+=;:&@é模", min_size=1, max_size=6).map("k{}".format), min_size=1, max_size=2))
def test_ray_is_given_a_path_that_it_reads_for_any_key(s3, monkeypatch, parts):
    from ray.data.datasource.path_util import _resolve_paths_and_filesystem

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setattr("airflow_provider_xtrain.runtime.data.files.ACCESS", s3.access())
    root = f"s3://{s3.bucket}/{uuid.uuid4().hex}"
    s3.access().open(root).write("/".join(parts) + ".csv", b"a\n1\n")
    (uri,) = list_files(root)
    (path,), filesystem = _resolve_paths_and_filesystem([path_of(uri)], filesystem_of(uri))
    assert filesystem.open_input_stream(path).read() == b"a\n1\n"


@pytest.mark.parametrize("size", [0, 1000, 11 << 20])
def test_the_server_copies_a_file_only_if_it_is_the_one_that_was_listed(s3, s3_uri, monkeypatch, size):
    monkeypatch.setattr("airflow_provider_xtrain.run.store.s3._COPY_PART", 5 << 20)
    store, data = s3.access().open(s3_uri), random.Random(0).randbytes(size)
    store.write("own/é +%20", data)
    source, key = f"{s3_uri}/own/é +%20", f"{s3_uri.partition(f'{s3.bucket}/')[2]}/own/é +%20"
    modified = s3.client.head_object(Bucket=s3.bucket, Key=key)["LastModified"].timestamp()

    assert not store.copy_from(source, "copy", size + 1, modified)
    assert not store.copy_from(source, "copy", size, modified - 60)
    assert not store.copy_from(f"{source}-absent", "copy", size, modified)
    assert not store.copy_from("s3://absent/file", "copy", size, modified)
    assert store.read("copy") is None
    assert store.copy_from(source, "copy", size, modified)
    assert store.read("copy") == data
