"""What users do in the browser. test_real_runs.py does it to jobs on Ray, and test_logins.py without a cluster."""

import hashlib
import re
import tarfile

from playwright.sync_api import expect

from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.journal.folder import Run
from airflow_provider_xtrain.run.store import Access
from tests.support.browser import (
    chart,
    clear_task,
    column,
    confirm,
    figure,
    open_training_tab,
    screenshot,
    task_page,
    trigger_from_form,
)
from tests.support.waiting import wait_for

LONG_MS = 300_000


class Training:
    """The task instance that trains in a DAG run."""

    def __init__(self, airflow, dag_id, run_id, task_id="train"):
        self.airflow, self.dag_id, self.run_id, self.task_id = airflow, dag_id, run_id, task_id

    def instance(self, task_id=None):
        path = f"dags/{self.dag_id}/dagRuns/{self.run_id}/taskInstances/{task_id or self.task_id}"
        return self.airflow.api("GET", path)

    def wait_until(self, state, task_id=None):
        wait_for(lambda: self.instance(task_id)["state"] == state, timeout=400, every=1)

    def stored(self):
        folder = task_uri(self.airflow.env["AIRFLOW__XTRAIN__STORAGE"], self.dag_id, self.run_id, self.task_id)
        return Run.newest(folder, Access()).journal.state

    def open(self, page):
        page.goto(task_page(self.airflow, self.dag_id, self.run_id, self.task_id))
        return open_training_tab(page)

    def audit_log(self):
        """Who used which of the tab's actions, oldest first."""
        query = {"dag_id": self.dag_id, "run_id": self.run_id, "task_id": self.task_id, "order_by": "event_log_id"}
        events = self.airflow.api("GET", "eventLogs", params=query)["event_logs"]
        return [(event["owner"], event["event"]) for event in events if event["event"].startswith("xtrain_")]


def set_variable(airflow, key, value):
    action = {"action": "create", "action_on_existence": "overwrite", "entities": [{"key": key, "value": value}]}
    airflow.api("PATCH", "variables", json={"actions": [action]})


def fail_clear_and_resume(page, airflow, learning_rate):
    """What a new user does with the DAG `digits`."""
    wait_for(lambda: airflow.http.get("/api/v2/dags/digits").is_success, every=1)
    run_id = trigger_from_form(page, airflow, "digits", {"Fail once at epoch": 5, "Learning rate": learning_rate})
    training = Training(airflow, "digits", run_id)
    training.wait_until("failed")
    tab = training.open(page)
    expect(tab.locator("#failure")).to_contain_text("Failing once at epoch 5")
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to epoch 4")
    assert training.stored().spec.config["lr"] == float(learning_rate)
    expect(tab.locator("#failure")).to_contain_text("No try is left. Clearing the task resumes from epoch 4.")
    expect(tab.locator("main")).not_to_contain_text(re.compile(r"(?<!Optimizer )\bsteps?\b|retry may help"))

    clear_task(page)
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to epoch 12", timeout=LONG_MS)
    expect(tab.locator("#summary")).to_contain_text("Finished")
    expect(tab.locator("#summary")).to_contain_text("12 of 12")
    expect(tab.locator("tr.attempt")).to_have_count(2)
    expect(tab.locator("tr.attempt").first).to_contain_text("Resumed from epoch 4")
    training.wait_until("success")

    page.reload()
    expect(tab.locator("#summary")).to_contain_text("Finished")
    screenshot(page, "digits-tab")
    page.get_by_role("link", name="Logs", exact=True).click()
    # Airflow renders only the lines in view, which may be a long log's first or its last.
    expect(page.get_by_text(re.compile("Resuming|Training finished")).first).to_be_visible()


def stop_resume_and_finish(page, readers_page, airflow):
    """The DAG `endless` has retries, never ends by itself, and saves only when it is told to end."""
    training = Training(airflow, "endless", airflow.trigger("endless"))
    tab = training.open(page)
    expect(chart(tab, "train_loss")).to_be_visible(timeout=LONG_MS)
    readers_tab = training.open(readers_page)
    expect(readers_tab.locator("#actions")).to_contain_text("you need permission to edit")
    expect(readers_tab.locator("#actions button")).to_have_count(0)
    readers_page.goto("about:blank")

    tab.get_by_role("button", name="Stop", exact=True).click()
    page.keyboard.press("Enter")  # the dialog opens on Cancel
    expect(tab.get_by_role("dialog")).to_have_count(0)
    assert (training.audit_log(), training.stored().kept()) == ([], [])
    tab.get_by_role("button", name="Stop", exact=True).click()
    confirm(tab, "Stop", says="Airflow does not retry it")
    expect(tab.locator("#summary")).to_contain_text("StoppedA clear resumes it from step", timeout=LONG_MS)
    (last_save,) = training.stored().kept()
    assert (training.instance()["state"], training.instance()["try_number"]) == ("failed", 1)

    clear_task(page)
    expect(tab.locator("tr.attempt").first).to_contain_text(f"Resumed from step {last_save.step:,}", timeout=LONG_MS)
    expect(tab.locator("#summary")).to_contain_text("Running")
    tab.get_by_role("button", name="Finish early").click()
    confirm(tab, "Finish", says="The task succeeds")
    expect(tab.locator("#summary")).to_contain_text("FinishedEnded early", timeout=LONG_MS)
    training.wait_until("success")
    assert training.audit_log() == [("editor", "xtrain_stop"), ("editor", "xtrain_finish")]


def diverge_rewind_and_undo(page, readers_page, airflow):
    """A night of the DAG `nightly` diverges, and its editor follows the tab's advice."""
    set_variable(airflow, "nightly_lr", "1")
    wait_for(lambda: airflow.http.get("/api/v2/dags/nightly").is_success, every=1)
    airflow.api("PATCH", "dags/nightly", json={"is_paused": False})
    training = Training(airflow, "nightly", airflow.trigger("nightly"))
    training.wait_until("upstream_failed", "promote")
    before = training.stored().kept()
    tab = training.open(page)
    advised = tab.get_by_role("button", name="Rewind to step")
    expect(advised).to_be_visible()
    step = int(advised.inner_text().split()[-1])
    (sound,) = [checkpoint for checkpoint in before if checkpoint.step == step]
    assert sound.metrics["val_loss"] < 2
    expect(figure(tab, "loss")).to_contain_text("outliers cut off")
    screenshot(page, "failure")
    read_and_download(readers_page, training, sound)

    set_variable(airflow, "nightly_lr", "0.003")
    advised.click()
    confirm(tab, "Rewind and clear", says="val_loss")
    expect(tab.locator("#summary")).to_contain_text("Finished", timeout=LONG_MS)
    training.wait_until("success", "promote")
    assert training.stored().result["metrics"]["val_loss"] < 1
    expect(tab.locator("tr.attempt .changed")).to_have_text(["config.lr 1", "config.lr 0.003"])
    expect(chart(tab, "loss")).to_have_attribute(
        "aria-description", re.compile(f"Rewound: lr 1.0 → 0.003.* step {step}")
    )

    tab.get_by_role("button", name="Undo rewind").click()
    confirm(tab, "Undo", says=f"up to step {before[-1].step} come back")
    expect(tab.locator("#divergence")).to_contain_text("Diverged at step")
    assert training.stored().kept()[-1] == before[-1]

    row = tab.locator("#checkpoints tbody tr").first
    row.get_by_role("button", name="Protect", exact=True).click()
    confirm(tab, "Protect", says="xtrain prune")
    expect(row).to_contain_text("protected")
    assert before[-1].path in training.stored().protected
    row.get_by_role("button", name="Unprotect").click()
    confirm(tab, "Unprotect", says="may then delete it")
    assert before[-1].path not in training.stored().protected
    actions = [("editor", f"xtrain_{name}") for name in ("rewind", "undo_rewind", "protect", "unprotect")]
    assert training.audit_log() == [("reader", "xtrain_download"), *actions]
    return training


def read_and_download(page, training, checkpoint):
    tab = training.open(page)
    expect(tab.locator("#failure")).to_contain_text(f"step {checkpoint.step} (")
    expect(tab.get_by_role("button", name=re.compile("Rewind|Protect|Finish"))).to_have_count(0)
    place = column(tab, "checkpoints", "Step").index(str(checkpoint.step))
    tab.get_by_role("button", name="Download").nth(place).click()
    with page.expect_download() as download:
        confirm(tab, "Download", says="tar file")
    with tarfile.open(download.value.path()) as tar:
        files = {member.name.partition("/")[2]: tar.extractfile(member).read() for member in tar if member.isfile()}
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert checksums == {name: about["sha256"] for name, about in checkpoint.files.items()}
    page.goto("about:blank")


def compare_runs(page, airflow):
    """Three runs of the DAG `digits`, and the way from their table to one of them."""
    for lr in ("0.0005", "0.003", "0.03"):
        training = Training(airflow, "digits", airflow.trigger("digits", {"lr": lr}))
        training.wait_until("success")
    page.goto(f"{airflow.url}/dags/digits")
    page.get_by_role("link", name="Training runs").click()
    runs = page.frame_locator("iframe[title='Training runs']")
    expect(chart(runs, "loss")).to_have_attribute("aria-label", "loss up to epoch 12")
    assert column(runs, "runs", "config.lr")[:3] == ["0.03", "0.003", "0.0005"]
    screenshot(page, "runs")

    runs.get_by_role("link", name=training.run_id).click()
    tab = page.frame_locator("iframe[title=Training]")
    expect(tab.locator("#config")).to_contain_text("config.lr0.03")
    assert page.url == f"{task_page(airflow, 'digits', training.run_id, 'train')}/plugin/training"
    tab.get_by_role("link", name="Compare with other runs").click()
    expect(runs.locator("#runs")).to_contain_text(training.run_id)


def resume_a_script(page, airflow):
    training = Training(airflow, "digits_script", airflow.trigger("digits_script", {"fail_at": 1900}))
    training.wait_until("success")
    tab = training.open(page)
    expect(chart(tab, "loss")).to_have_attribute("aria-description", re.compile("Attempt 2: exact at step 1,000"))
    expect(tab.locator("#summary")).to_contain_text("3,000 of 3,000")
    screenshot(page, "training")
