// Asks for the task's run again and again, and hands it to the sections.

import { assignColors, drawCharts, repaintCharts } from "./charts.js";
import { fill, h } from "./dom.js";
import { drawOrigin } from "./origin.js";
import { drawAttempts, drawCheckpoints, drawConfig, drawDivergence, drawFailure, drawKey, drawSummary } from "./sections.js";
import { drawStages } from "./stages.js";
import { drawTrials } from "./trials.js";

const PAUSES = { loading: 50, live: 2000, settled: 6000 };
const SETTLED = ["success", "failed", "skipped", "upstream_failed", "removed"];
const REFUSALS = {
  401: "You are logged out. Reload Airflow's page to log in.",
  403: "You need permission to read this DAG's task instances and their logs.",
};

const given = new URLSearchParams(location.search);
let run = null;
let chosen = null; // until a box is ticked, the server draws the best trials
let stage = null;
let timer = null;
let request = null;

function address() {
  const query = new URLSearchParams({ run_id: given.get("run_id"), task_id: given.get("task_id") });
  // For a task that is not mapped, Airflow leaves its placeholder in the address.
  if (/^\d+$/.test(given.get("map_index"))) query.set("map_index", given.get("map_index"));
  for (const trial of chosen ? ["", ...chosen] : []) query.append("trial", trial); // "" tells none from unchosen
  if (stage) query.set("stage", stage);
  return `api/dags/${encodeURIComponent(given.get("dag_id"))}/training?${query}`;
}

function choose(trial, wanted) {
  chosen = (chosen ?? run.drawn).filter((one) => one !== trial);
  if (wanted) chosen.unshift(trial);
  refresh();
}

function chooseStage(number) {
  stage = number;
  chosen = null;
  refresh();
}

function showEmpty(heading, text) {
  fill("empty", [heading, text], () => [h("h2", heading), h("p", text)]);
}

function show(answer) {
  run = answer.run ?? run; // between two tries the server may not know where the run is
  document.getElementById("empty").hidden = run !== null;
  document.getElementById("run").hidden = run === null;
  if (run === null) {
    if (["failed", "up_for_retry"].includes(answer.task_state)) {
      return showEmpty("The task failed before any training started", "The Logs tab has its error.");
    }
    const heading = SETTLED.includes(answer.task_state) ? "This task has no training" : "No training has started";
    return showEmpty(heading, "Tasks of XTrainOperator and XTuneOperator show their curves, attempts and checkpoints here.");
  }
  assignColors(run.drawn);
  drawSummary(run, answer.task_state);
  drawStages(run, chooseStage);
  drawFailure(run);
  drawDivergence(run);
  drawOrigin(run, () => drawCharts(run));
  drawConfig(run);
  drawKey(run);
  drawCharts(run);
  drawTrials(run, choose);
  drawAttempts(run);
  drawCheckpoints(run);
}

function showTrouble(text) {
  Object.assign(document.getElementById("trouble"), { hidden: !text || run === null, textContent: text });
  if (text && run === null) showEmpty("The training cannot be shown", text);
}

async function ask(signal) {
  const reply = await fetch(address(), { signal }).catch(() => null);
  const answer = await reply?.json().catch(() => null);
  if (reply?.ok && answer) return { answer };
  const detail = typeof answer?.detail === "string" ? answer.detail : null;
  const general = reply ? `Airflow answered ${reply.status}.` : "Airflow does not answer.";
  return { trouble: REFUSALS[reply?.status] ?? detail ?? general };
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const { signal } = (request = new AbortController());
  const { answer, trouble } = await ask(signal);
  if (signal.aborted) return;
  const pace = answer?.run?.loading ? "loading" : !answer || SETTLED.includes(answer.task_state) ? "settled" : "live";
  timer = setTimeout(() => document.hidden || refresh(), PAUSES[pace]);
  if (answer) show(answer);
  showTrouble(trouble);
}

/** Airflow's own switch when the page is in its frame, else the system's setting. */
function followTheme() {
  const outer = window.frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    document.documentElement.classList.toggle("dark", outer ? outer.classList.contains("dark") : system.matches);
    repaintCharts();
  };
  if (outer) new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  system.addEventListener("change", apply);
  apply();
}

followTheme();
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
