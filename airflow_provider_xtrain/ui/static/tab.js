// The Training tab: asks for the task's run again and again, and hands it to the sections.

import { Actions } from "./actions.js";
import { ask, trainingAddress } from "./airflow.js";
import { drawAlarms } from "./alarms.js";
import { drawAttempts } from "./attempts.js";
import { ChartGroup } from "./charts.js";
import { drawCheckpoints } from "./checkpoints.js";
import { assignColors } from "./colors.js";
import { drawMetrics, drawSystem } from "./metrics.js";
import { drawConfig, drawOrigin } from "./origin.js";
import { keepRefreshing, PAUSES, showContent, showEmpty, showTrouble } from "./page.js";
import { drawParameters } from "./parameters.js";
import { drawStages } from "./stages.js";
import { drawSummary } from "./summary.js";
import { Table } from "./table.js";
import { drawTrials } from "./trials.js";

const SETTLED = ["success", "failed", "skipped", "upstream_failed", "removed"];

const given = new URLSearchParams(location.search);
const task = { dag_id: given.get("dag_id"), run_id: given.get("run_id"), task_id: given.get("task_id"), map_index: -1 };
// For a task that is not mapped, Airflow leaves its placeholder in the address.
if (/^\d+$/.test(given.get("map_index"))) task.map_index = Number(given.get("map_index"));

const metrics = new ChartGroup("metrics", "Metrics");
const system = new ChartGroup("system", "System");
const trials = new Table("trials", "Trials", (trial) => metrics.highlight(trial?.id));
const checkpoints = new Table("checkpoints", "Checkpoints");
const actions = new Actions(task, () => refresh());

let run = null;
let chosenTrials = null; // until a box is ticked, the server draws the best trials
let chosenStage = null; // until one is chosen, the server shows the current stage

function address() {
  const query = [];
  if (chosenTrials) query.push(["trial", ""]); // so that the server can tell no trial from no choice
  for (const trial of chosenTrials ?? []) query.push(["trial", trial]);
  if (chosenStage) query.push(["stage", chosenStage]);
  return trainingAddress(task, "", query);
}

function chooseTrial(id, isWanted) {
  chosenTrials = (chosenTrials ?? run.drawn).filter((trial) => trial !== id);
  if (isWanted) chosenTrials.unshift(id);
  refresh();
}

function chooseStage(number) {
  chosenStage = number;
  chosenTrials = null;
  refresh();
}

function showNoRun(taskState) {
  if (["failed", "up_for_retry"].includes(taskState)) {
    showEmpty("The task failed before any training started", "The Logs tab has its error.");
    return;
  }
  const heading = SETTLED.includes(taskState) ? "This task has no training" : "No training has started";
  showEmpty(heading, "Tasks of XTrainOperator and XTuneOperator show their curves, attempts and checkpoints here.");
}

function show(answer) {
  if (run && answer.run && (run.stage_id !== answer.run.stage_id || run.uri !== answer.run.uri)) {
    // The zoom and the ticked trials were another stage's, or another generation's.
    chosenTrials = null;
    metrics.view.zoom = null;
    system.view.zoom = null;
  }
  run = answer.run ?? run; // between two tries the server may not know where the run is
  if (run === null) {
    showNoRun(answer.task_state);
    return;
  }
  showContent();
  assignColors(run.drawn);
  actions.run = run;
  actions.mayEdit = answer.may_edit;
  actions.taskIsOver = SETTLED.includes(answer.task_state);
  actions.draw();
  drawSummary(run, answer.task_state);
  drawAlarms(run, actions);
  drawStages(run, chooseStage);
  drawMetrics(metrics, run);
  drawTrials(trials, run, chooseTrial);
  drawParameters(run);
  drawSystem(system, run);
  drawAttempts(run);
  drawCheckpoints(checkpoints, run, actions);
  drawConfig(run);
  drawOrigin(task, run);
}

async function update(signal) {
  const { answer, trouble, status } = await ask(address(), { signal });
  if (signal.aborted) return null;
  if (status === 409 && chosenStage) {
    chosenStage = null; // the run has started over, and has no such stage yet
    return PAUSES.loading;
  }
  if (answer) show(answer);
  showTrouble(trouble);
  if (answer?.run?.loading) return PAUSES.loading;
  const isSettled = !answer || (SETTLED.includes(answer.task_state) && !answer.run?.is_live);
  return isSettled ? PAUSES.settled : PAUSES.live;
}

const refresh = keepRefreshing(update);
