"""A cluster that cannot start fails early with its cause, and one that has to wait says why. No Ray starts here."""

import json
import time

import pytest

from airflow_provider_xtrain import cli
from airflow_provider_xtrain.launch.clusters.kuberay.ray_cluster import ray_cluster_of
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.run.errors import InputError
from airflow_provider_xtrain.ui.overview import overview
from airflow_provider_xtrain.ui.reader import RunReader
from tests.kuberay.control_plane import ControlPlane
from tests.kuberay.kubelet import IMAGE, IMAGE_WITHOUT_RAY, SLOW_IMAGE
from tests.support.waiting import wait_for


def add_quota(kubernetes, namespace, hard):
    kubernetes.create("resourcequotas", namespace, {"metadata": {"name": "team"}, "spec": {"hard": hard}})
    wait_for(lambda: kubernetes.list("resourcequotas", namespace)[0]["status"].get("used"))


def check(capsys, tmp_path, settings, *flags):
    capsys.readouterr()
    code = cli.main(["check", "--json", "--storage", str(tmp_path), "--kuberay", json.dumps(settings), *flags])
    return code, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"namespace": "absent"}, "In the namespace 'absent', this identity may not: create rayjobs.ray.io, get"),
        ({"tolerations": [{"key": "gpu", "efect": "NoSchedule"}]}, r"unknown field .*tolerations\[0\].efect"),
        ({"volumes": [{"name": "data", "emptyDir": "yes"}]}, "emptyDir.*Correct that in `kuberay`"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_claimed(training, settings, said):
    task = training(kuberay={"image": IMAGE, **settings})
    with pytest.raises(InputError, match=said):
        task.start()
    assert not task.run.store.files()


def test_a_quota_that_is_too_small_is_refused_at_once(training, kubernetes, namespace):
    add_quota(kubernetes, namespace, {"requests.nvidia.com/gpu": "8"})
    with pytest.raises(InputError, match=r"needs 16 of requests.nvidia.com/gpu, and the quota 'team' .* allows 8"):
        training(kuberay={"image": IMAGE, "gpus_per_pod": 8}, num_workers=16, use_gpu=True).start()


def test_wrong_credentials_are_named(training, kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubernetes.kubeconfig(token="expired"))
    with pytest.raises(InputError, match="does not accept the credentials"):
        training().start()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"image": "registry.example/typo:1"}, "registry.example/typo:1: not found. Check the image's name"),
        ({"image": IMAGE_WITHOUT_RAY}, "could not run `ray start` (exit code 127)"),
        ({"service_account": "absent"}, 'serviceaccount "absent" not found'),
        ({"volume_mounts": [{"name": "data", "mountPath": "/data"}]}, 'Not found: "data"'),
    ],
)
def test_pods_that_can_never_start_fail_the_task_without_a_retry(training, settings, said):
    error = training(kuberay={"image": IMAGE, **settings}).fail()
    assert isinstance(error, InputError)
    assert said in str(error)


def test_a_manifest_that_kuberay_refuses_is_removed(training):
    manifest = ray_cluster_of({"image": IMAGE}, Spec("a:b"), None)
    manifest["spec"]["workerGroupSpecs"][0]["minReplicas"] = 5
    error = training(kuberay=manifest).fail()
    assert isinstance(error, InputError)
    assert "minReplicas greater than maxReplicas" in str(error)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"kuberay": {"image": SLOW_IMAGE}}, f'Pulling image "{SLOW_IMAGE}" for the head pod'),
        ({"kuberay": {"image": IMAGE, "queue": "research"}}, "Queued in Kueue's queue 'research'"),
        ({"kuberay": {"image": SLOW_IMAGE, "gpus_per_pod": 8}, "use_gpu": True}, "1 Insufficient nvidia.com/gpu"),
    ],
)
def test_the_log_and_the_tab_say_why_a_cluster_waits_and_a_released_one_goes_at_once(training, arguments, said):
    task = training(**arguments).start()
    task.until(lambda: said in task.log, timeout=60)
    run = task.run
    run.journal.read()
    reader = RunReader(run)
    reader.refresh()
    shown = overview(reader, "deferred")
    assert shown["status"] == "waiting"
    assert said in shown["waiting_for"]

    task._supervisor.release()
    assert task.state.attempt.outcome.cause == "stopped"


def test_a_quota_that_others_use_is_waited_for_until_schedule_timeout(training, kubernetes, namespace):
    add_quota(kubernetes, namespace, {"pods": "3"})
    first = training(kuberay={"image": SLOW_IMAGE}).start()
    wait_for(lambda: len(kubernetes.list("pods", namespace)) == 2)
    error = training(kuberay={"image": SLOW_IMAGE}, schedule_timeout=1).fail()
    first._supervisor.release()

    assert not isinstance(error, InputError)
    assert "schedule_timeout. The namespace's quota is used up for now: forbidden: exceeded quota: team" in str(error)


def test_an_attaching_try_moves_the_deadline_and_a_changed_image_replaces_the_cluster(training, kubernetes, namespace):
    def ray_jobs():
        return [
            job["spec"] for job in kubernetes.list("rayjobs", namespace) if "deletionTimestamp" not in job["metadata"]
        ]

    task = training(kuberay={"image": SLOW_IMAGE}, stop_timeout=55).start(deadline=time.time() + 1000)
    assert 1090 < ray_jobs()[0]["activeDeadlineSeconds"] < 1110
    task.start(deadline=time.time() + 5000)
    assert "Attaching to attempt 1" in task.log
    assert 5090 < ray_jobs()[0]["activeDeadlineSeconds"] < 5120
    task.start()
    assert "activeDeadlineSeconds" not in ray_jobs()[0]

    task.start(kuberay={"image": SLOW_IMAGE, "memory": "2Gi"})
    assert [spec["jobId"] for spec in ray_jobs()] == [task.state.attempts[1].job_id]
    task._supervisor.release()


def test_every_kind_of_generated_manifest_passes_strict_validation(capsys, tmp_path, kubernetes, namespace):
    job = tmp_path / "job.json"
    job.write_text(
        json.dumps(
            {
                "entrypoint": "a:b",
                "storage": str(tmp_path),
                "use_gpu": True,
                "resources_per_worker": {"GPU": 0.5, "licence": 1},
                "kuberay": {
                    "image": IMAGE,
                    "service_account": "trainer",
                    "image_pull_secrets": ["registry"],
                    "node_selector": {"pool": "gpu"},
                    "tolerations": [{"key": "gpu", "operator": "Exists"}],
                    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
                    "volume_mounts": [{"name": "data", "mountPath": "/data"}],
                },
            }
        )
    )
    for extra in ("num_workers=4", "num_workers=[2, 8]", "search_space={x: {grid: [1, 2]}}"):
        assert (
            cli.main(
                [
                    "run",
                    str(job),
                    "--num-workers=2" if "search" in extra else "--new",
                    "--with",
                    extra,
                    "--dry-run",
                    "--json",
                ]
            )
            == 0
        )
        manifest = json.loads(capsys.readouterr().out)
        assert (
            kubernetes.create("rayjobs", namespace, manifest, "?dryRun=All&fieldValidation=Strict")["kind"] == "RayJob"
        )


def test_check_passes_with_the_shipped_role_and_names_each_missing_permission(capsys, tmp_path, kubernetes, namespace):
    code, found = check(capsys, tmp_path, {"image": IMAGE}, "--forward-credentials")
    assert (code, list(found)) == (0, ["storage from here", "crd", "permissions", "dry run", "quota"])

    (role,) = kubernetes.list("roles", namespace)
    kubernetes.patch("roles", role, {"rules": [rule | {"verbs": ["get", "list"]} for rule in role["rules"]]})
    wait_for(lambda: check(capsys, tmp_path, {"image": IMAGE})[0] == 1)
    _, found = check(capsys, tmp_path, {"image": IMAGE}, "--forward-credentials")
    missing = "create rayjobs.ray.io, patch rayjobs.ray.io, delete rayjobs.ray.io, create secrets."
    assert missing in found["permissions"]["detail"]
    assert found["dry run"]["status"] == "skipped"


def test_a_missing_crd_is_named(training, tmp_path, monkeypatch, capsys):
    (tmp_path / "bare").mkdir()
    with ControlPlane(tmp_path / "bare") as bare:
        monkeypatch.setenv("KUBECONFIG", bare.kubeconfig())
        with pytest.raises(InputError, match=r"lacks the CRD rayjobs.ray.io. Install KubeRay"):
            training().start()
        assert check(capsys, tmp_path, {"image": IMAGE})[1]["crd"]["status"] == "failed"
