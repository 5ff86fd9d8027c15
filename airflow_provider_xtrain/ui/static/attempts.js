// The timeline and the table of a run's attempts.

import { details, where } from "./alarms.js";
import { badge, fill, h, tableCard } from "./dom.js";
import { clock, duration, plural, setting, stepText } from "./format.js";
import { lasted } from "./summary.js";

const HEADINGS = ["Attempt", "Ran for", "What happened", "Lost work", "Waiting"];

function tone({ ending }) {
  if (ending === null) return "running";
  if (["finished", "stopped"].includes(ending.cause)) return ending.cause;
  return "failed";
}

function costCells(run, cost) {
  if (!cost) return [h("td"), h("td")];
  let from = "Started over";
  if (cost.resumed_from !== null) from = `Resumed from ${stepText(run, cost.resumed_from)}`;
  return [
    h(
      "td.cost",
      h("b", duration(cost.lost_seconds)),
      h("small", `${plural(cost.lost_steps, run.unit)} lost`),
      h("small", from),
    ),
    h("td.waited", duration(cost.idle_seconds)),
  ];
}

function attemptRow(run, attempt) {
  const { ending } = attempt;
  const story = h("td.story", badge(ending?.cause ?? "running", tone(attempt)));
  if (attempt.is_undone) story.append(badge("undone", "stopped"));
  if (ending && ending.cause !== "finished") {
    story.append(h("span", ending.message.split("\n")[0], h("small.inline", where(run, ending))));
    story.append(details(ending, `details-${attempt.number}`));
  }
  for (const [name, value] of Object.entries(attempt.settings)) {
    story.append(h("div.changed", h("code", name), ` ${setting(value)}`));
  }
  return h(
    "tr.attempt",
    h("td", h("b", `Attempt ${attempt.number}`), h("small", `Try ${attempt.try_number}`)),
    h("td", h("span.lasted"), h("small", clock(attempt.started))),
    story,
    costCells(run, attempt.cost),
  );
}

/** A row for something that happened inside an attempt. */
function eventRow(run, kind, label, { trial, time, cost }, story) {
  return h(
    `tr.event.${kind}`,
    h("td", label, trial && h("small", `Trial ${trial}`)),
    h("td", time && h("small", clock(time))),
    h("td.story", story),
    costCells(run, cost),
  );
}

function eventRows(run, attempt) {
  const restarts = attempt.restarts.map((restart) => {
    const message = restart.message.replace(/^[^:]*: /, ""); // its start repeats the cause
    const story = [badge(restart.cause, "restart"), message, h("small.inline", where(run, restart))];
    return eventRow(run, "restart", "Restart", restart, story);
  });
  const verdicts = attempt.resumes.map((resume) => {
    const isWrong = ["differs", "started over"].includes(resume.verdict);
    return eventRow(run, "verdict", "Resume", resume, [
      badge(resume.verdict, isWrong ? "restart" : "finished"),
      resume.text,
    ]);
  });
  const stragglers = attempt.stragglers.map((found) => {
    const percent = Math.round(100 * found.share);
    const text = `The others wait for rank ${found.rank} (${found.node.host}) ${percent}% of the time.`;
    return eventRow(run, "straggler", "Straggler", found, text);
  });
  const nodes = attempt.left_out_nodes.map((left) =>
    eventRow(run, "node", "Node left out", left, `${left.node.host}: ${left.reason}`),
  );
  return [restarts, verdicts, stragglers, nodes];
}

function timeline(run) {
  const start = run.attempts[0].started;
  const span = Math.max((run.attempts.at(-1).ended ?? run.now) - start, 1e-3);
  const percent = (seconds) => `${(100 * seconds) / span}%`;
  const bars = run.attempts.map((attempt) => {
    const style = { left: percent(attempt.started - start), width: percent(lasted(run, attempt)) };
    return h(`div.bar.${tone(attempt)}`, { style, title: `Attempt ${attempt.number}` }, attempt.number);
  });
  const restarts = run.attempts.flatMap((attempt) => attempt.restarts);
  const notches = restarts.map(({ time, message }) =>
    h("div.notch", { style: { left: percent(time - start) }, title: message }),
  );
  return [...bars, ...notches];
}

export function drawAttempts(run) {
  const headings = HEADINGS.map((name) => h("th", name));
  const rows = run.attempts.map((attempt) => [attemptRow(run, attempt), eventRows(run, attempt)]);
  fill("attempts", h("h2", "Attempts"), tableCard("attempt-table", headings, rows, h("div.timeline")));
  // These change with the clock. Drawing the table again for them would take away the reader's selection.
  document.querySelectorAll(".lasted").forEach((cell, place) => {
    cell.textContent = duration(lasted(run, run.attempts[place]));
  });
  document.querySelector(".timeline").replaceChildren(...timeline(run));
}
