import re

from playwright.sync_api import expect

from tests.support.browser import chart, clear_task, open_training_tab, screenshot, task_page, trigger_from_form
from tests.support.waiting import wait_for


def fail_clear_and_resume(page, airflow, pictures, learning_rate=None):
    """What a new user does with the DAG `digits`. The screenshots' names begin with `pictures`."""
    wait_for(lambda: airflow.http.get("/api/v2/dags/digits").is_success, every=1)
    fields = {"Fail once at epoch": 5} | ({"Learning rate": learning_rate} if learning_rate else {})
    run_id = trigger_from_form(page, airflow, "digits", fields)

    def state():
        return airflow.api("GET", f"dags/digits/dagRuns/{run_id}/taskInstances/train")["state"]

    wait_for(lambda: state() in ("failed", "success"), timeout=300, every=1)
    page.goto(task_page(airflow, "digits", run_id, "train"))
    tab = open_training_tab(page)
    expect(tab.locator("#failure")).to_contain_text("Failing once at epoch 5")
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to epoch 4")
    assert state() == "failed"
    if learning_rate:
        expect(tab.locator("#config")).to_contain_text(f'"lr": {float(learning_rate)}')
    expect(tab.locator("#failure")).to_contain_text("No try is left. Clearing the task resumes from step 4.")
    screenshot(page, f"{pictures}-failed")

    clear_task(page)
    expect(chart(tab, "loss")).to_have_attribute("aria-label", "loss up to epoch 12", timeout=300_000)
    expect(tab.locator("#summary")).to_contain_text("Finished")
    expect(tab.locator("#summary")).to_contain_text("12 of 12")
    expect(tab.locator("tr.attempt")).to_have_count(2)
    expect(tab.locator("tr.attempt").first).to_contain_text("Resumed from epoch 4")
    wait_for(lambda: state() == "success", every=1)

    page.reload()
    expect(tab.locator("#summary")).to_contain_text("Finished")
    screenshot(page, f"{pictures}-tab")
    page.get_by_role("link", name="Logs", exact=True).click()
    # Airflow renders only the lines in view, which may be a long log's first or its last.
    expect(page.get_by_text(re.compile("Resuming|Training finished")).first).to_be_visible()
    screenshot(page, f"{pictures}-log")
