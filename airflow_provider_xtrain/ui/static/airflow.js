// Requests to Airflow's API server, and links to Airflow's pages. A task is its dag_id, run_id, task_id and map_index.

import { h } from "./dom.js";

const encode = encodeURIComponent;

/** Returns the reply's JSON as `answer`, or a sentence for the reader as `trouble`. */
export async function ask(address, options = {}) {
  let reply = null;
  let answer = null;
  try {
    reply = await fetch(address, options);
    answer = await reply.json();
  } catch (error) {
    console.debug(`No JSON came from ${address}.`, error);
    return { trouble: reply ? `Airflow answered ${reply.status}.` : "Airflow does not answer." };
  }
  if (reply.ok) return { answer };
  if (reply.status === 401) return { trouble: "You are logged out. Reload Airflow's page to log in." };
  if (answer?.detail === "Forbidden") {
    const right = options.method ? "edit this DAG's task instances" : "read this DAG's task instances and their logs";
    return { trouble: `You need permission to ${right}.` };
  }
  if (typeof answer?.detail === "string") return { trouble: answer.detail, status: reply.status };
  return { trouble: `Airflow answered ${reply.status}.` };
}

export const trainingsAddress = (dagId) => `api/dags/${encode(dagId)}/trainings`;

/** The address of one of this plugin's endpoints for a task. `more` has pairs of a name and a value. */
export function trainingAddress({ dag_id, ...rest }, endpoint = "", more = []) {
  const query = new URLSearchParams([...Object.entries(rest), ...more]);
  return `api/dags/${encode(dag_id)}/training${endpoint}?${query}`;
}

function askAirflow(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  return ask(`../api/v2/${path}`, { method, headers, body: JSON.stringify(body) });
}

export function clearTask({ dag_id, run_id, task_id, map_index }) {
  return askAirflow("POST", `dags/${encode(dag_id)}/clearTaskInstances`, {
    dag_run_id: run_id,
    task_ids: [map_index < 0 ? task_id : [task_id, map_index]],
    include_downstream: true,
    only_failed: false,
    dry_run: false,
  });
}

export function markFailed({ dag_id, run_id, task_id, map_index }) {
  const path = `dags/${encode(dag_id)}/dagRuns/${encode(run_id)}/taskInstances/${encode(task_id)}/${map_index}`;
  return askAirflow("PATCH", path, { new_state: "failed" });
}

/** Airflow lets its frames load no other page in the window, so a click changes the route of its own router. */
function link(path, text) {
  const element = h("a", { href: `../${path}` }, text);
  element.onclick = (event) => {
    if (window.frameElement === null) return;
    event.preventDefault();
    parent.history.pushState(null, "", element.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  };
  return element;
}

export function linkToTraining({ dag_id, run_id, task_id, map_index }, text) {
  const mapped = map_index < 0 ? "" : `/mapped/${map_index}`;
  return link(`dags/${encode(dag_id)}/runs/${encode(run_id)}/tasks/${encode(task_id)}${mapped}/plugin/training`, text);
}

export const linkToRuns = (dagId, text) => link(`dags/${encode(dagId)}/plugin/training-runs`, text);
