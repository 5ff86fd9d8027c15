// A DAG's Training runs tab: a table of its runs, and the curves of those that are ticked.

import { ask, linkToTraining, trainingAddress, trainingsAddress } from "./airflow.js";
import { ChartGroup } from "./charts.js";
import { assignColors, colorOf } from "./colors.js";
import { statusCell } from "./dom.js";
import { clock, duration, number, plural } from "./format.js";
import { keepRefreshing, PAUSES, showContent, showEmpty, showTrouble } from "./page.js";
import { drawColumn, namesIn, own, Table } from "./table.js";

const DRAWN_AT_FIRST = 4;
const MOST_DRAWN = 20;
const MOST_SETTINGS = 40;

const dagId = new URLSearchParams(location.search).get("dag_id");
const metrics = new ChartGroup("metrics", "Metrics");
const table = new Table("runs", "Runs", (run) => metrics.highlight(run?.id));

let list = { runs: [] };
let chosen = null; // until a box is ticked, the newest runs are drawn
/** For each drawn run's id: the Training tab's data as `shown`, and the `version` of the row that it was asked for. */
const curves = new Map();

function taskOf({ dag_id, run_id, task_id, map_index }) {
  return { dag_id, run_id, task_id, map_index };
}

const taskName = ({ task_id, map_index }) => (map_index < 0 ? task_id : `${task_id} [${map_index}]`);

function withNames(run) {
  return { ...run, id: JSON.stringify(taskOf(run)), label: `${taskName(run)} of ${run.run_id}` };
}

const drawnIds = () => chosen ?? list.runs.slice(0, DRAWN_AT_FIRST).map(({ id }) => id);

const drawnRuns = () => list.runs.filter(({ id }) => drawnIds().includes(id));

function choose(id, isWanted) {
  chosen = drawnIds().filter((other) => other !== id);
  if (isWanted) chosen = [id, ...chosen].slice(0, MOST_DRAWN);
  draw();
  refresh();
}

function columns(runs) {
  const metricNames = [...new Set(runs.map((run) => run.metric).filter(Boolean))];
  const readable = runs.filter((run) => run.status !== "unreadable");
  const differs = (name) => readable.some((run) => own(run.settings, name) !== own(readable[0].settings, name));
  const settingNames = namesIn(readable, "settings").filter(differs).slice(0, MOST_SETTINGS);
  const timeColumn = (id, name, format) => {
    return { id, name, kind: "number", value: (run) => run[id], cell: (run) => run[id] != null && format(run[id]) };
  };
  return [
    drawColumn(drawnIds(), choose),
    { id: "run", name: "DAG run", value: (run) => run.run_id, cell: (run) => linkToTraining(run, run.run_id) },
    { id: "task", name: "Task", value: taskName },
    { id: "status", name: "Status", value: (run) => run.status, cell: statusCell },
    ...metricNames.map((name) => {
      return {
        id: `best-${name}`,
        name: `Best ${name}`,
        kind: "number",
        value: (run) => (run.metric === name ? run.best : null),
      };
    }),
    timeColumn("seconds", "Run time", duration),
    runs.some((run) => run.gpu_hours) && timeColumn("gpu_hours", "GPU hours", number),
    ...settingNames.map((name) => {
      const value = (run) => own(run.settings, name);
      return { id: `setting-${name}`, name, kind: "setting", value, cell: (run) => String(value(run) ?? "–") };
    }),
    { id: "attempts", name: "Attempts", kind: "number", value: (run) => run.attempt_count },
    timeColumn("started", "Started", clock),
  ].filter(Boolean);
}

/** A chart for each metric of the drawn runs, with a line for each run. A sweep's line is that of its best trial. */
function charts() {
  const byName = new Map();
  for (const { id, label } of drawnRuns()) {
    const shown = curves.get(id)?.shown;
    for (const { name, lines } of shown?.charts ?? []) {
      if (!byName.has(name)) byName.set(name, { name, lines: [], lost: [], marks: [], axis: shown.axis });
      const chart = byName.get(name);
      if (!chart.axis.includes(shown.axis)) chart.axis += ` or ${shown.axis}`;
      chart.lines.push({ ...lines[0], id, label, color: colorOf(id) });
    }
  }
  return [...byName.values()];
}

function draw() {
  const { runs, unread, has_older } = list;
  showContent();
  assignColors(drawnIds());
  const notes = [`${has_older ? "The newest " : ""}${plural(runs.length, "run")}, with the settings that differ.`];
  if (unread) notes.push(`Reading ${number(unread)} more…`);
  table.draw(runs, columns(runs), notes.join(" "));
  const drawn = charts();
  const axes = [...new Set(drawn.flatMap(({ axis }) => axis.split(" or ")))].join(" or ");
  metrics.draw(drawn, `${axes && `By ${axes}. `}Tick up to ${MOST_DRAWN} runs to draw them.`);
}

/** Asks for the curves of the drawn runs that may have changed. Returns the first trouble, if any. */
async function updateCurves(signal) {
  let firstTrouble = null;
  for (const id of curves.keys()) {
    if (!drawnIds().includes(id)) curves.delete(id);
  }
  for (const run of drawnRuns()) {
    const version = JSON.stringify(run);
    const known = curves.get(run.id);
    if (run.status === "unreadable" || (known?.version === version && !known.shown?.loading)) continue;
    const { answer, trouble } = await ask(trainingAddress(taskOf(run)), { signal });
    if (signal.aborted) return null;
    firstTrouble ??= trouble;
    if (answer) curves.set(run.id, { version, shown: answer.run });
  }
  draw();
  return firstTrouble;
}

async function update(signal) {
  const { answer, trouble } = await ask(trainingsAddress(dagId), { signal });
  if (signal.aborted) return null;
  if (trouble) {
    showTrouble(trouble);
    return PAUSES.settled;
  }
  list = { ...answer, runs: answer.runs.map(withNames) };
  if (list.runs.length === 0 && !list.unread) {
    showEmpty("This DAG has no training runs", "Runs of XTrainOperator and XTuneOperator are compared here.");
    return PAUSES.settled;
  }
  draw();
  const curveTrouble = await updateCurves(signal);
  if (signal.aborted) return null;
  showTrouble(curveTrouble);
  const isLoading = list.unread > 0 || [...curves.values()].some(({ shown }) => shown?.loading);
  return isLoading && !curveTrouble ? PAUSES.loading : PAUSES.settled;
}

const refresh = keepRefreshing(update);
