"""Chromium, and a user's moves in Airflow's UI."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import expect, sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert path, "The browser tests need `chromium` on PATH."
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


def new_page(browser, width=1500, height=1100, **options):
    """A page with cookies of its own."""
    page = browser.new_page(viewport={"width": width, "height": height}, locale="en-US", timezone_id="UTC", **options)
    page.set_default_timeout(PATIENCE_MS)
    return page


def screenshot(page, name, **options):
    """Saved only if XTRAIN_SCREENSHOTS names a folder."""
    folder = os.environ.get("XTRAIN_SCREENSHOTS")
    if folder:
        page.mouse.move(0, 0)
        page.screenshot(path=Path(folder, f"{name}.png"), animations="disabled", **options)


def task_page(airflow, dag_id, run_id, task_id, map_index=None):
    mapped = "" if map_index is None else f"/mapped/{map_index}"
    return f"{airflow.url}/dags/{dag_id}/runs/{quote(run_id, safe='')}/tasks/{task_id}{mapped}"


def log_in(page, airflow, name):
    """Returns the page. The password is the name."""
    page.goto(airflow.url)
    page.locator("input[name=username]").fill(name)
    page.locator("input[name=password]").fill(name)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("link", name="Dags").first).to_be_visible()
    return page


def trigger_from_form(page, airflow, dag_id, fields):
    """Fill in Airflow's trigger form, where `fields` has values by their titles. Returns the new run's id."""
    page.goto(f"{airflow.url}/dags/{dag_id}")
    page.get_by_role("button", name="Trigger").first.click()
    dialog = page.get_by_role("dialog")
    for title, value in fields.items():
        field = dialog.get_by_role("group").filter(has_text=title).last.locator("input, textarea")
        field.press("ControlOrMeta+a")
        field.press_sequentially(str(value), delay=100)  # some of the form's boxes rewrite their text at each key
        field.blur()
    with page.expect_response(lambda reply: reply.request.method == "POST" and reply.url.endswith("/dagRuns")) as sent:
        dialog.get_by_role("button", name="Trigger").click()
    assert sent.value.ok, sent.value.text()
    return sent.value.json()["dag_run_id"]


def clear_task(page):
    """On a task instance's page."""
    page.get_by_role("button", name=re.compile("shift.c to clear|Clear Task Instance")).click()
    with page.expect_response(_is_real_clear) as sent:
        page.get_by_role("dialog").get_by_role("button", name="Confirm").click()
    assert sent.value.ok, sent.value.text()
    expect(page.get_by_role("dialog")).to_have_count(0)


def _is_real_clear(reply):
    return reply.url.endswith("/clearTaskInstances") and not reply.request.post_data_json["dry_run"]


def open_training_tab(page):
    """On a task instance's page. Returns the tab's frame."""
    page.get_by_role("link", name="Training", exact=True).click()
    return page.frame_locator("iframe[title=Training]")


def chart(tab, metric):
    """Its label says how far it goes: `loss up to epoch 12`."""
    return tab.locator(f"figure:has(h3:text-is('{metric}')) [role=img]")


def figure(tab, metric):
    return tab.locator(f"figure:has(h3:text-is('{metric}'))")


def column(tab, table, heading):
    """The texts in the column of one of the page's tables."""
    headings = tab.locator(f"#{table} th").all_inner_texts()
    return tab.locator(f"#{table} tbody td:nth-child({headings.index(heading) + 1})").all_inner_texts()


def in_both_themes(page, name):
    """For a page outside Airflow's frame, which follows the system's theme."""
    page.set_viewport_size({"width": 1100, "height": 600})
    for theme, ink in (("light", "rgb(24, 33, 47)"), ("dark", "rgb(232, 237, 245)")):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_css("color", ink)
        screenshot(page, f"{name}-{theme}", full_page=True)


def pixels_of(chart, color):
    """How many of a chart's pixels have about this colour."""
    count = """(canvas, color) => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      const fits = (at) => data[at + 3] > 100 && color.every((value, place) => Math.abs(data[at + place] - value) < 8);
      return data.filter((_, at) => at % 4 === 0 && fits(at)).length;
    }"""
    return chart.locator("canvas").evaluate(count, color)


def axis_labels(page, redraw):
    """The texts that charts paint while `redraw` runs."""
    page.evaluate("""() => {
      const paint = (window.realFillText ??= CanvasRenderingContext2D.prototype.fillText);
      window.painted = [];
      CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        if (this.textAlign === "right") window.painted.push(text);
        paint.call(this, text, ...place);
      };
    }""")
    redraw()
    page.wait_for_function("() => window.painted.length > 0")
    return [text for text in dict.fromkeys(page.evaluate("window.painted")) if text]


def confirm(tab, verb, says):
    """Check what an action's dialog says, and agree."""
    dialog = tab.get_by_role("dialog")
    expect(dialog).to_contain_text(says)
    dialog.get_by_role("button", name=verb, exact=True).click()
    expect(dialog).to_have_count(0)
