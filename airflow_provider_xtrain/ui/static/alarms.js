// The cards that say that a run has failed or diverged, and what to do. At most one of them shows.

import { fill, h } from "./dom.js";
import { stepText } from "./format.js";

/** For example " on rank 3 (gpu-7) after step 120". */
export function where(run, { rank, node, step }) {
  let text = "";
  if (rank != null) text += ` on rank ${rank}`;
  if (node?.host) text += ` (${node.host})`;
  if (step != null) text += ` after ${stepText(run, step)}`;
  return text;
}

export const details = ({ detail }, id) =>
  detail && h("details", { id }, h("summary", { id: `${id}-summary` }, "Details"), h("pre", detail));

/** The log's advice has its commands between backticks. */
function adviceText(text) {
  const parts = text.split("`").map((part, place) => (place % 2 ? h("code", part) : part));
  return h("p.advice", parts);
}

function rewindButton(run, actions) {
  const checkpoint = run.divergence?.checkpoint;
  if (!checkpoint) return null;
  const label = `Rewind to ${stepText(run, checkpoint.step)}`;
  return h("div", actions.rewindButton(checkpoint, label, "rewind-advised"));
}

function failureCard(run, actions) {
  const { number, ending } = run.attempts.at(-1);
  return h(
    "div.card.alarm",
    h("h2", `Attempt ${number} failed: ${ending.cause.replaceAll("_", " ")}${where(run, ending)}`),
    h("p.message", ending.message),
    details(ending, "failure-details"),
    adviceText(run.advice),
    rewindButton(run, actions),
  );
}

function divergenceCard(run, actions) {
  const { metric, step, advice } = run.divergence;
  const heading = h("h2", `Diverged at ${stepText(run, step)}: ${metric} is NaN or infinite`);
  return h("div.card.alarm", heading, adviceText(advice), rewindButton(run, actions));
}

export function drawAlarms(run, actions) {
  const hasFailed = run.status === "failed";
  fill("failure", hasFailed && failureCard(run, actions));
  fill("divergence", !hasFailed && run.divergence && divergenceCard(run, actions));
}
