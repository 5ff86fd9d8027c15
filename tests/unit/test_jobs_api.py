"""Reaching a cluster: addresses, tokens, TLS and connections."""

import ipaddress
import json
import ssl
import subprocess
from datetime import datetime, timedelta, timezone

import boto3
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from airflow_provider_xtrain import cli, hooks
from airflow_provider_xtrain.aws import s3_settings
from airflow_provider_xtrain.launch.address import clean_address
from airflow_provider_xtrain.launch.bundle import module_package
from airflow_provider_xtrain.launch.jobs import Jobs
from airflow_provider_xtrain.launch.request import JobRequest
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import ConnectionNotFoundError, InputError
from airflow_provider_xtrain.run.store.s3_client import S3Options
from tests.support.fake_ray import FakeRay
from tests.support.proxy import LoopbackServer
from tests.support.runs import claim, new_run


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ("head", "http://head:8265"),
        (" head:8000/ ", "http://head:8000"),
        ("HTTP://Head:8265/#/jobs", "http://head:8265"),
        ("https://proxy/ray/a/", "https://proxy/ray/a"),
        ("[::1]:8265", "http://[::1]:8265"),
    ],
)
def test_addresses_are_cleaned(given, clean):
    assert clean_address(given) == clean


@pytest.mark.parametrize("given", ["ray://head:10001", "head:6379", "auto", "", None, "head:port", "a b"])
def test_a_wrong_address_gets_the_dashboards_named(given):
    with pytest.raises(InputError, match="http://head:8265"):
        clean_address(given)


def test_credentials_in_an_address_are_refused_unquoted():
    with pytest.raises(InputError) as raised:
        clean_address("https://me:marker-secret@head")
    assert "marker-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("wanted", "given", "advice"),
    [
        ("right", None, "Put the cluster's token"),
        ("right", "marker-secret", "token is wrong"),
        (None, "marker-secret", "empty the connection's Token"),
        ("right", "marker-secret\nmore", "line break"),
        ("right", "marker-secret…", "non-ASCII"),
    ],
)
def test_a_wrong_token_fails_at_once_with_the_fix(wanted, given, advice):
    with FakeRay(wanted) as ray, pytest.raises(InputError, match=advice) as raised:
        Jobs(ray.address, given).find("job")
    assert "marker-secret" not in str(raised.value)


def test_a_proxys_own_header_does_not_pass_for_rays_token():
    with FakeRay("right") as ray:
        ray.next_answers = [(401, "")]
        with pytest.raises(InputError, match="Put the cluster's token"):
            Jobs(ray.address, proxy_authorization="Basic abc").find("job")


def test_a_package_is_uploaded_once_and_pinned():
    with FakeRay() as ray:
        for _ in range(2):
            Jobs(ray.address).upload(module_package("train", "x = 1"))
    assert [method for method, _ in ray.requests] == ["GET", "PUT", "GET", "GET"]


def test_a_run_uri_stays_text_in_the_jobs_shell(tmp_path):
    uri = '/runs/it\'s "$HOME"; echo x `id`'
    request = JobRequest(Spec("a:b"), runtime_env={"py_executable": "printf '%s\\n'"})
    printed = subprocess.check_output(request.body(uri, 3, "job")["entrypoint"], shell=True, text=True, cwd=tmp_path)
    assert printed.splitlines()[-2:] == [uri, "3"]


@pytest.fixture
def private_ca(tmp_path):
    """A server's TLS context for 127.0.0.1, and the file that vouches for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "private")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (tmp_path / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key")
    return context, str(tmp_path / "ca.pem")


def try_connection(monkeypatch, connection):
    text = connection if isinstance(connection, str) else json.dumps({"conn_type": "xtrain", **connection})
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", text)
    return hooks.XTrainHook("cluster").test_connection()


def test_https_with_a_private_ca_a_path_prefix_and_a_token(monkeypatch, private_ca):
    with FakeRay("token", "/ray/a", private_ca[0]) as ray:
        fields = {"host": f"{ray.address}/", "password": "token\n"}
        assert "Set the connection's CA bundle" in try_connection(monkeypatch, fields)[1]
        assert "Cannot read the CA" in try_connection(monkeypatch, {**fields, "extra": {"ca_bundle": "/absent"}})[1]
        assert try_connection(monkeypatch, {**fields, "extra": {"ca_bundle": private_ca[1]}})[0]
        assert try_connection(monkeypatch, {**fields, "extra": {"verify_tls": "False"}})[0]
        assert try_connection(monkeypatch, f"https://:token@127.0.0.1:{ray.port}/ray/a?verify_tls=false")[0]


def test_a_proxy_that_wants_a_client_certificate_gets_it(monkeypatch, private_ca, tmp_path):
    context, certificate = private_ca
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(certificate)
    with FakeRay(tls=context) as ray:

        def answer(**extra):
            return try_connection(monkeypatch, {"host": ray.address, "extra": {"ca_bundle": certificate, **extra}})

        assert not answer()[0]
        assert "client certificate" in answer(client_cert=certificate)[1]
        assert answer(client_cert=certificate, client_key=str(tmp_path / "key"))[0]


def test_a_missing_path_prefix_is_hinted_at(monkeypatch):
    with FakeRay(prefix="/ray") as ray:
        assert "path prefix" in try_connection(monkeypatch, {"host": "127.0.0.1", "port": ray.port})[1]


def test_a_named_connection_that_is_missing_never_means_the_embedded_ray():
    with pytest.raises(ConnectionNotFoundError, match="was not found"):
        hooks.ClusterRef.choose("absent", None)
    with pytest.raises(ConnectionNotFoundError, match="'absent' was not found"):
        s3_settings("absent")


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("AIRFLOW__XTRAIN__OUTAGE_TIMEOUT", "5m")
    with pytest.raises(InputError, match=r"\[xtrain\] outage_timeout"):
        hooks.access(None)


def record_headers(server, body=b""):
    """Makes the server answer every request with `body`. Returns the list that collects their headers."""
    seen = []

    def answer(exchange):
        seen.append(exchange.headers)
        exchange.reply(200, body)

    server.answer = answer
    return seen


@pytest.mark.parametrize(
    ("conn_id", "host", "is_sent"),
    [
        ("xtrain_default", "http://127.0.0.1:{port}", True),
        ("xtrain_default", "127.0.0.1:{port}/another/prefix", True),
        ("xtrain_default", "http://localhost:{port}", False),
        ("xtrain_default", "http://127.0.0.1:9", False),
        ("xtrain_default", "https://127.0.0.1:{port}", False),
        ("xtrain_default", "ray://127.0.0.1:10001", False),
        ("xtrain_default", "", False),
        ("named", "http://127.0.0.1:9", False),
        ("named", "", True),
    ],
)
def test_a_connections_secrets_go_only_to_the_address_they_were_stored_for(monkeypatch, conn_id, host, is_sent):
    with FakeRay() as ray:
        seen = record_headers(ray, b'{"ray_version": "2.61.0"}')
        fields = {
            "host": host.format(port=ray.port),
            "password": "marker-1",
            "extra": {"proxy_authorization": "marker-2"},
        }
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": "xtrain", **fields}))
        hooks.ClusterRef.choose(conn_id, ray.address).open().connect().version()
    assert ["marker-1" in str(seen[0]), "marker-2" in str(seen[0])] == [is_sent, is_sent]


def test_a_ray_address_that_wants_the_withheld_token_names_the_fix(ray):
    with FakeRay(ray.token) as other, pytest.raises(InputError, match=r"stored for another address.*ray_conn_id"):
        hooks.ClusterRef.choose(None, other.address).open().connect().find("job")


@pytest.mark.parametrize(("own_address", "is_sent"), [("", True), ("127.0.0.1:{port}", True), ("127.0.0.1:9", False)])
def test_xtrain_stop_sends_the_token_of_ray_address_to_no_other_cluster(monkeypatch, tmp_path, own_address, is_sent):
    with FakeRay() as ray:
        seen = record_headers(ray, b'{"status": "FAILED"}')
        claim(new_run(tmp_path), cluster=ray.address)
        monkeypatch.setenv("RAY_ADDRESS", own_address.format(port=ray.port))
        monkeypatch.setenv("RAY_AUTH_TOKEN", "marker")
        assert cli.main(["stop", str(tmp_path)]) == 0
    assert ("marker" in str(seen[0])) == is_sent


@pytest.mark.parametrize("uses_tls", [False, True])
def test_only_a_large_upload_to_s3_asks_before_it_sends_its_body(private_ca, uses_tls):
    context, certificate = private_ca
    with LoopbackServer(context if uses_tls else None) as server:
        seen = record_headers(server)
        client = S3Options().apply_to(boto3.Session().client("s3", endpoint_url=server.endpoint, verify=certificate))
        for size in (0, 100, 2 << 20):
            client.put_object(Bucket="runs", Key="file", Body=bytes(size))
    assert [headers["Expect"] for headers in seen] == [None, None, "100-continue"]
