"""From the arguments to a RayJob. tests/kuberay has Kubernetes validate them."""

import io
import json
import subprocess
import sys
import zipfile

import pytest
import yaml

from airflow_provider_xtrain import XTrainOperator
from airflow_provider_xtrain.cli import main
from airflow_provider_xtrain.hooks import KubeRayRef
from airflow_provider_xtrain.launch.bundle import module_package
from airflow_provider_xtrain.launch.clusters.kuberay import manifests, moving, preflight
from airflow_provider_xtrain.launch.clusters.kuberay.affinity import affinity_away_from, forbids
from airflow_provider_xtrain.launch.clusters.kuberay.ray_cluster import groups_of, ray_cluster_of
from airflow_provider_xtrain.launch.request import JobRequest
from airflow_provider_xtrain.run.arguments.parsing import check_arguments, spec_of, with_defaults
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import InputError
from tests.support.docs import ROOT

BAN = {"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}
MANIFEST = """\
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mine
  namespace: ml
  labels: {team: vision}
spec:
  rayVersion: "2.60.0"
  headGroupSpec:
    template:
      spec:
        restartPolicy: Always
        containers:
          - name: head
            image: lm:1
            ports: [{name: metrics, containerPort: 8080}]
            env: [{name: AWS_ENDPOINT_URL_S3, value: "http://minio"}]
        volumes: [{name: code, configMap: {name: code, defaultMode: 0755}}]
"""


def request_of(settings=None, folder=None, variables=None, **arguments):
    kuberay = settings if isinstance(settings, str) else {"image": "lm:1", **(settings or {})}
    given = check_arguments(with_defaults({"entrypoint": "lm:train", "kuberay": kuberay, **arguments}))
    spec = spec_of(given)
    cluster = ray_cluster_of(given["kuberay"], spec, folder)
    return JobRequest(spec, runtime_env=given["runtime_env"], storage_variables=variables or {}, ray_cluster=cluster)


def ray_job(*given, **arguments):
    return manifests.ray_job(request_of(*given, **arguments), "s3://ml/run/gen-1", 1, "name")


def container(group):
    return group["template"]["spec"]["containers"][0]


GRID = {"search_space": {"x": {"grid": [1, 2, 3, 4, 5, 6]}}}


@pytest.mark.parametrize(
    ("settings", "arguments", "replicas", "limits", "scales"),
    [
        ({}, {}, (1, 1), "2 8Gi", False),
        ({"gpus_per_pod": 8}, {"num_workers": 16, "use_gpu": True}, (2, 2), "32 128Gi 8", False),
        ({"gpus_per_pod": 8}, {"num_workers": 9, "use_gpu": True}, (2, 2), "32 128Gi 8", False),
        ({}, {"num_workers": 4, "use_gpu": True, "resources_per_worker": {"GPU": 0.5}}, (2, 2), "4 16Gi 1", False),
        (
            {},
            {"num_workers": 3, "use_gpu": True, "resources_per_worker": {"GPU": 2, "CPU": 12}},
            (3, 3),
            "12 32Gi 2",
            False,
        ),
        (
            {"cpus_per_pod": 8, "memory": "20G"},
            {"num_workers": 6, "resources_per_worker": {"CPU": 3}},
            (3, 3),
            "8 20G",
            False,
        ),
        ({}, {"resources_per_worker": {"memory": 20 * 2**30}}, (1, 1), "2 30Gi", False),
        ({"gpus_per_pod": 2}, {"num_workers": (2, 8), "use_gpu": True}, (1, 4), "8 32Gi 2", True),
        ({"queue": "research"}, {"num_workers": (2, 8)}, (8, 8), "2 8Gi", False),
        ({}, GRID, (1, 6), "2 8Gi", True),
        ({}, {**GRID, "num_workers": 2, "max_concurrent_trials": 2}, (2, 4), "2 8Gi", True),
    ],
)
def test_the_worker_group_follows_from_the_workers(settings, arguments, replicas, limits, scales):
    cluster = ray_job(settings, **arguments)["spec"]["rayClusterSpec"]
    head, workers = groups_of(cluster)
    assert (workers["minReplicas"], workers["maxReplicas"]) == replicas
    assert workers["replicas"] == replicas[0]
    assert " ".join(container(workers)["resources"]["limits"].values()) == limits
    assert workers["template"]["spec"]["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": limits.split()[1]}
    assert cluster.get("enableInTreeAutoscaling", False) == scales
    assert head["rayStartParams"]["num-cpus"] == "0"


def test_settings_reach_the_pods():
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    settings = {"service_account": "trainer", "node_selector": {"spot": True}, "volume_mounts": mounts, "queue": "q"}
    job = ray_job(settings, resources_per_worker={"licence": 1}, stop_timeout=200)
    head, workers = (group["template"]["spec"] for group in groups_of(job["spec"]["rayClusterSpec"]))

    assert (workers["nodeSelector"], "nodeSelector" in head) == ({"spot": "true"}, False)
    assert [pod["serviceAccountName"] for pod in (head, workers)] == ["trainer"] * 2
    assert (workers["containers"][0]["volumeMounts"], workers["terminationGracePeriodSeconds"]) == (mounts, 230)
    assert job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["resources"] == {"CPU": "1", "GPU": "0", "licence": "1"}
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"


def test_the_head_stays_up_for_the_workers_last_save():
    for group in groups_of(ray_job(stop_timeout=200)["spec"]["rayClusterSpec"]):
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] == 230
        assert {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": "200"} in container(group)["env"]


def test_a_pod_has_a_cpu_to_read_datasets_with():
    (workers,) = ray_job(num_workers=2, datasets={"train": "data:load"})["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (workers["replicas"], workers["resources"]["CPU"]) == (2, "2")


@pytest.mark.parametrize(
    "extra", [{"kube_config": "/a/path"}, {"kube_config": "token: [secret"}, {"kube_config_path": "/"}]
)
def test_a_kubeconfig_that_cannot_be_used_is_named_and_not_quoted(monkeypatch, extra):
    monkeypatch.setenv("AIRFLOW_CONN_KUBE", json.dumps({"conn_type": "kubernetes", "extra": extra}))
    with pytest.raises(InputError, match="'kube' has no usable kubeconfig") as raised:
        KubeRayRef("kube").open()
    assert "secret" not in str(raised.value)


def test_kuberay_ends_the_cluster_without_airflow():
    spec = ray_job(schedule_timeout=600)["spec"]
    assert (spec["shutdownAfterJobFinishes"], spec["ttlSecondsAfterFinished"], spec["backoffLimit"]) == (True, 0, 0)
    assert (spec["preRunningDeadlineSeconds"], spec["rayClusterSpec"]["authOptions"]) == (660, {"mode": "token"})
    assert "preRunningDeadlineSeconds" not in ray_job(schedule_timeout=None)["spec"]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ({"kuberay": {"image": "a"}}, 1800),
        ({"kuberay": "a.yaml", "orphan_timeout": 21600}, 21600),
        ({}, 21600),
        ({"kuberay": "a.yaml", "orphan_timeout": None}, None),
    ],
)
def test_only_the_default_orphan_timeout_is_shorter(given, seconds):
    assert XTrainOperator(task_id="train", entrypoint="a:b", **given)._arguments()["orphan_timeout"] == seconds
    assert spec_of(check_arguments(with_defaults({"entrypoint": "a:b", **given}))).orphan_timeout == seconds


def test_forwarded_keys_are_only_in_the_secret_and_other_values_stay_text():
    variables = {"AWS_ACCESS_KEY_ID": "key-1", "AWS_SECRET_ACCESS_KEY": "secret-1", "AWS_REGION": "$(HOME)"}
    job = ray_job(variables=variables, runtime_env={"env_vars": {"A": "1e3 😀"}})
    secret = manifests.secret(request_of(variables=variables), {"metadata": {"name": "name", "uid": "1"}})

    assert not [value for value in ("key-1", "secret-1") if value in json.dumps(job)]
    assert secret["stringData"] == {"AWS_ACCESS_KEY_ID": "key-1", "AWS_SECRET_ACCESS_KEY": "secret-1"}
    for group in groups_of(job["spec"]["rayClusterSpec"]):
        assert {"name": "AWS_REGION", "value": "$$(HOME)"} in container(group)["env"]
    assert yaml.safe_load(job["spec"]["runtimeEnvYAML"])["env_vars"]["A"] == "1e3 😀"
    assert manifests.secret(request_of(), {}) is None


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"---\n{text}---\n".encode(),
    ],
)
def test_a_whole_manifest_is_kept_but_for_what_the_promise_needs(tmp_path, encode):
    (tmp_path / "cluster.yaml").write_bytes(encode(MANIFEST))
    job = ray_job("cluster.yaml", tmp_path, {"AWS_ENDPOINT_URL_S3": "http://outside", "AWS_REGION": "eu"})
    head = job["spec"]["rayClusterSpec"]["headGroupSpec"]

    assert (job["metadata"]["name"], job["metadata"]["namespace"], job["metadata"]["labels"]["team"]) == (
        "name",
        "ml",
        "vision",
    )
    assert head["template"]["spec"]["restartPolicy"] == "Never"
    assert [port["name"] for port in container(head)["ports"]] == ["metrics", "dashboard"]
    assert head["template"]["spec"]["volumes"][0]["configMap"]["defaultMode"] == 0o755
    values = [variable.get("value") or variable["valueFrom"] for variable in container(head)["env"]]
    assert values == ["http://minio", "eu", {"fieldRef": {"fieldPath": "spec.nodeName"}}, "90"]


def test_every_pod_is_told_its_node_and_prefers_those_that_were_not_left_out():
    request = request_of()
    fingerprint = request.fingerprint
    job = manifests.ray_job(request, "s3://ml/run/gen-1", 2, "name", avoided_nodes={"bad"})
    for group in groups_of(job["spec"]["rayClusterSpec"]):
        assert "XTRAIN_KUBERNETES_NODE" in [variable["name"] for variable in container(group)["env"]]
        (preferences,) = group["template"]["spec"]["affinity"]["nodeAffinity"].values()
        assert preferences == [{"weight": 100, "preference": {"matchFields": [BAN]}}]
    assert request.fingerprint == fingerprint


def test_a_ban_narrows_each_of_the_pods_own_choices():
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    pod = {"affinity": {"podAffinity": {}, "nodeAffinity": {required: {"nodeSelectorTerms": zones}}}}
    banned = affinity_away_from(pod, ["bad"], ["bad"])
    assert banned["nodeAffinity"][required]["nodeSelectorTerms"] == [zone | {"matchFields": [BAN]} for zone in zones]
    assert "podAffinity" in banned
    assert (forbids({"affinity": banned}, "bad"), forbids(pod, "bad")) == (True, False)


@pytest.mark.parametrize(
    ("settings", "arguments", "said"),
    [
        ({"image": None}, {}, "needs an 'image'"),
        ({"image": "https://hub/lm"}, {}, "must be an image such as"),
        ({"gpu_per_pod": 8}, {}, "Did you mean 'gpus_per_pod'"),
        ({"namespace": "ML"}, {}, "lower-case"),
        ({"memory": 64}, {}, "such as '64Gi'"),
        ({"memory": "64GB"}, {}, "such as '64Gi'"),
        ({"tolerations": {"key": "gpu"}}, {}, "list of dicts"),
        ({"gpus_per_pod": 8}, {}, "Set use_gpu=True"),
        ({"gpus_per_pod": 1}, {"use_gpu": True, "resources_per_worker": {"GPU": 2}}, "Raise kuberay.'gpus_per_pod'"),
        ({"memory": "1Gi"}, {"resources_per_worker": {"memory": 2**31}}, "Raise kuberay.'memory'"),
        ({}, {"resources_per_worker": {"a'; id": 1}}, "Rename"),
        ({}, {"search_space": "a:b"}, "Set max_concurrent_trials"),
        ({}, {"ray_address": "head:8265"}, "Keep one of the two"),
        ({}, {"entrypoint_resources": {"CPU": 1}}, "Drop entrypoint_resources"),
        ({"kind": "RayJob"}, {}, "takes a RayCluster"),
        ({"kind": "RayCluster", "spec": {"headGroupSpec": {}}}, {}, "headGroupSpec.template.spec.containers must list"),
        ("absent.yaml", {}, "Cannot read"),
    ],
)
def test_a_mistake_names_its_fix(tmp_path, settings, arguments, said):
    with pytest.raises(InputError, match=said):
        ray_job(settings, tmp_path, **arguments)


def test_a_changed_cluster_changes_the_fingerprint():
    assert request_of().fingerprint == request_of().fingerprint != request_of({"memory": "9Gi"}).fingerprint


@pytest.mark.parametrize("program", ["Très_Long." * 20 + ":Main", "训练:训练"])
def test_any_program_gives_a_valid_name(program):
    name = manifests.new_name(Spec(program), 9999)
    assert len(name) <= 44
    assert all(part.isascii() and part.isalnum() for part in name.split("-"))
    assert name.islower()


def test_code_in_storage_has_one_top_folder():
    (name,) = zipfile.ZipFile(io.BytesIO(module_package("task", "x = 1").in_one_folder())).namelist()
    assert name.split("/")[1:] == ["task.py"]


def test_the_shipped_role_has_the_checked_permissions_and_no_more():
    role = next(yaml.safe_load_all((ROOT / "docs/kuberay-role.yaml").read_text()))
    granted = [
        (verb, f"{kind}.{rule['apiGroups'][0]}".rstrip("."))
        for rule in role["rules"]
        for kind in rule["resources"]
        for verb in rule["verbs"]
    ]
    assert sorted(granted) == sorted(preflight.permissions_needed(forwards_keys=True) + moving.PERMISSIONS)


def test_a_dry_run_prints_the_ray_job_and_needs_no_kubernetes(tmp_path, capsys):
    assert (
        main(["run", "a:b", "--storage", str(tmp_path), "--kuberay", "{image: lm:1, namespace: ml}", "--dry-run"]) == 0
    )
    job = yaml.safe_load(capsys.readouterr().out)
    assert (job["kind"], job["metadata"]["namespace"], list(tmp_path.iterdir())) == ("RayJob", "ml", [])


def test_only_a_task_that_runs_imports_kubernetes_and_a_missing_extra_is_named():
    code = """
import sys
from airflow_provider_xtrain import XTrainOperator, hooks
XTrainOperator(task_id="train", entrypoint="a:b", kuberay={"image": "lm:1"})
assert "kubernetes" not in sys.modules
sys.modules["kubernetes"] = None
hooks.KubeRayRef("any").open()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install airflow-provider-xtrain[kuberay]" in ended.stderr.splitlines()[-1]
