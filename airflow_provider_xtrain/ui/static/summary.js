// The row of tiles at the top of the Training tab. A tile is a label, a value and a note.

import { fill, h } from "./dom.js";
import { capital, duration, number, plural, roughly, stepText } from "./format.js";

const STATUS_NOTES = {
  starting: "The job and its workers are starting",
  stopping: "The job makes its last save",
  finishing: "The job ends at its next checkpoint",
  silent: "No heartbeat for over a minute",
};
const OTHER_TIME = { waiting: "waiting", starting: "starting", loading: "loading", saving: "saves", redone: "redone" };

const sum = (values) => values.reduce((total, value) => total + value, 0);

export const lasted = (run, attempt) => (attempt.ended ?? run.now) - attempt.started;

/** What a clear of the task does to a run that has ended unfinished. */
function effectOfClear(run) {
  if (run.trials || run.stages.length) return "A clear resumes it";
  if (run.resumes_from === null) return "A clear starts it again";
  return `A clear resumes it from ${stepText(run, run.resumes_from)}`;
}

function program(run) {
  if (!run.workers) return run.entrypoint;
  const count = [run.workers].flat().join(" to ");
  const kind = run.use_gpu ? "GPU worker" : "worker";
  return `${run.entrypoint}, ${count} ${kind}${run.workers === 1 ? "" : "s"}${run.trials ? " a trial" : ""}`;
}

function statusNote(run, taskState) {
  const isUnfinished = !run.is_live && run.status !== "finished";
  if (isUnfinished && taskState === "up_for_retry") return "Airflow will retry";
  if (run.status === "stopped") {
    const isAboutToRun = [null, "scheduled", "queued", "running"].includes(taskState);
    const next = isAboutToRun ? "The task is about to resume it" : effectOfClear(run);
    if (run.rewound_to === null) return next;
    return `Rewound to ${stepText(run, run.rewound_to)}. ${next}`;
  }
  if (run.ended_early) return "Ended early";
  return run.waiting_for ?? STATUS_NOTES[run.status] ?? program(run);
}

function progressTile(run) {
  if (run.progress === null) {
    return run.trials ? ["Trials", number(run.trial_count)] : [capital(run.unit), number(run.step)];
  }
  const { unit, done, total, seconds_left } = run.progress;
  let note = `${Math.floor((100 * done) / total)}%`;
  if (seconds_left !== null && run.status === "running") note = `About ${roughly(seconds_left)} left`;
  return [`${capital(unit)}s`, `${number(done)} of ${number(total)}`, note];
}

function bestTile(run) {
  const label = `Best ${run.metric}`;
  if (run.trials) {
    const winner = run.trials.find(({ id }) => id === run.best_trial);
    const trial = winner ?? run.trials.find(({ status }) => status !== "errored");
    const value = trial?.metrics[run.metric];
    return value != null && [label, number(value), `Trial ${trial.id}`];
  }
  const best = run.checkpoints.find(({ tags }) => tags.includes("best"));
  return best?.value != null && [label, number(best.value), `Checkpoint of ${stepText(run, best.step)}`];
}

function timeTiles(run) {
  const { attempts, time_spent: spent } = run;
  const restarts = attempts.flatMap((attempt) => attempt.restarts);
  const counts = [plural(attempts.at(-1).number, "attempt")];
  if (restarts.length) counts.push(plural(restarts.length, "restart"));
  const tiles = [["Run time", duration(sum(attempts.map((attempt) => lasted(run, attempt)))), counts.join(", ")]];
  if (spent) {
    const parts = Object.keys(OTHER_TIME).filter((name) => spent[name] >= 1);
    const note = parts.map((name) => `${duration(spent[name])} ${OTHER_TIME[name]}`).join(", ");
    tiles.push(["Useful time", `${Math.round(100 * spent.useful_share)}%`, note]);
  }
  const costs = [...attempts, ...restarts].map(({ cost }) => cost).filter(Boolean);
  if (costs.length) {
    const waited = duration(sum(costs.map((cost) => cost.idle_seconds)));
    tiles.push(["Lost work", duration(sum(costs.map((cost) => cost.lost_seconds))), `Besides ${waited} of waiting`]);
  }
  return tiles;
}

const tile = ([label, value, note]) => h("div.tile", h("span", label), h("strong", value), h("small", note));

export function drawSummary(run, taskState) {
  const status = ["Status", capital(run.status), statusNote(run, taskState)];
  const tiles = [status, progressTile(run), bestTile(run), ...timeTiles(run)].filter(Boolean);
  const { progress } = run;
  const bar = progress && h("progress", { max: progress.total, value: progress.done, ariaLabel: "Progress" });
  fill("summary", h(`div.card.${run.status}`, h("div.tiles", tiles.map(tile)), bar));
}
