"""The store and the journal on a real S3 server, behind a proxy that breaks."""

import hashlib
import io
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.config import Config

from airflow_provider_xtrain import download_checkpoint, hooks
from airflow_provider_xtrain.checkpoint.reader import CheckpointRef
from airflow_provider_xtrain.checkpoint.writer import upload
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, InputError, StorageError
from airflow_provider_xtrain.run.folder import Run
from airflow_provider_xtrain.run.journal import entry_key
from airflow_provider_xtrain.run.store import Access
from airflow_provider_xtrain.run.store.s3 import CLIENT_CONFIG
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
    work(Run(s3_uri, shaky), 3, acknowledged := [])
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
    monkeypatch.setattr(hooks, "_known", {})
    hooks.access("own_s3", outage_timeout=0).open(s3_uri).write("c/model", b"data")
    assert (download_checkpoint(f"{s3_uri}/c", tmp_path, aws_conn_id="own_s3") / "model").read_bytes() == b"data"
    variables = hooks.storage_variables("own_s3", forward_credentials=False)
    assert variables["AWS_ENDPOINT_URL_S3"] == s3.endpoint
    assert keys["password"] not in variables.values()
    assert keys["password"] in hooks.storage_variables("own_s3", forward_credentials=True).values()

    monkeypatch.delenv("AIRFLOW_CONN_OWN_S3")  # as when Airflow's API is away at the time of a renewal
    monkeypatch.setattr(hooks, "_AWS_CONNECTION_LIFE", 0)
    assert hooks.access("own_s3", outage_timeout=0).open(s3_uri).read("c/model") == b"data"
