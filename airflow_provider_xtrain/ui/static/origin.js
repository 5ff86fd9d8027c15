// What a run was made from: its settings, the checkpoint that its weights came from, and its place in storage.

import { ask, linkToTraining, trainingAddress } from "./airflow.js";
import { fill, h, uri } from "./dom.js";
import { listed, setting, stepText } from "./format.js";

let source = null;

export function drawConfig({ settings }) {
  const rows = Object.entries(settings).map(([name, value]) => h("div", h("dt", name), h("dd", setting(value))));
  fill("config", h("h2", "Config"), h("dl.card", rows));
}

function sourceLines() {
  const about = [];
  if (source.task) about.push(linkToTraining(source.task, `${source.task.task_id} of ${source.task.run_id}`));
  if (source.step != null) about.push(h("span", stepText(source, source.step)), h("span", listed(source.metrics)));
  return h("footer", { id: "source" }, h("span.muted", "Weights came from"), about, uri(source.uri));
}

/** The source is another run, so it is asked for once, apart from the refreshes. */
export async function drawOrigin(task, run) {
  if (run.source === null) {
    source = null;
  } else if (run.source !== source?.uri) {
    source = { uri: run.source };
    const { answer } = await ask(trainingAddress(task, "/source"));
    source = answer?.source ?? source;
  }
  fill("origin", source && sourceLines(), h("footer", h("span.muted", "Run"), uri(run.uri)));
}
