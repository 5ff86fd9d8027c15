// What both pages do alike: follow the theme, refresh themselves, and say when there is nothing to show.

import { fill, h } from "./dom.js";

export const PAUSES = { loading: 50, live: 2000, settled: 6000 };

const main = document.querySelector("main");

export function showEmpty(heading, text) {
  main.hidden = true;
  document.getElementById("empty").hidden = false;
  fill("empty", h("h2", heading), h("p", text));
}

export function showContent() {
  main.hidden = false;
  document.getElementById("empty").hidden = true;
}

/** Shows why a refresh failed, or with no text, that it did not. Content that is on the page stays. */
export function showTrouble(text) {
  const notice = document.getElementById("trouble");
  notice.hidden = !text || main.hidden;
  notice.textContent = text ?? "";
  if (text && main.hidden) showEmpty("The training cannot be shown", text);
}

/**
 * Calls `update(signal)` again and again while the page is visible. That returns the pause until the next call.
 * Returns a function that aborts the current call and starts the next at once.
 */
export function keepRefreshing(update) {
  let timer = null;
  let controller = null;
  async function refresh() {
    clearTimeout(timer);
    controller?.abort();
    controller = new AbortController();
    const { signal } = controller;
    const pause = await update(signal);
    if (!signal.aborted) timer = setTimeout(refreshIfVisible, pause);
  }
  function refreshIfVisible() {
    if (!document.hidden) refresh();
  }
  document.addEventListener("visibilitychange", refreshIfVisible);
  refresh();
  return refresh;
}

/** Follows Airflow's own switch when the page is in its frame, else the system's setting. Sends the event "theme". */
function followTheme() {
  const outer = window.frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const isDark = outer ? outer.classList.contains("dark") : system.matches;
    document.documentElement.classList.toggle("dark", isDark);
    document.dispatchEvent(new Event("theme"));
  };
  if (outer) new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  system.addEventListener("change", apply);
  apply();
}

followTheme();
