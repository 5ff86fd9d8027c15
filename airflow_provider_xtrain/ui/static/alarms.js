// The cards that say that a run has failed or diverged, and what to do. At most one of them shows.

import { fill, h } from "./dom.js";
import { number } from "./format.js";

/** For example " on rank 3 (gpu-7) after step 120". */
export function where(run, { rank, node, step }) {
  let text = "";
  if (rank != null) text += ` on rank ${rank}`;
  if (node?.host) text += ` (${node.host})`;
  if (step != null) text += ` after ${run.unit} ${number(step)}`;
  return text;
}

export const details = ({ detail }, id) =>
  detail && h("details", { id }, h("summary", { id: `${id}-summary` }, "Details"), h("pre", detail));

/** The log's advice has its commands between backticks. */
const adviceText = (text) =>
  h(
    "p.advice",
    text.split("`").map((part, place) => (place % 2 ? h("code", part) : part)),
  );

function rewindButton(run, actions) {
  const checkpoint = run.divergence?.checkpoint;
  if (!checkpoint) return null;
  return h(
    "div",
    actions.rewindButton(checkpoint, `Rewind to ${run.unit} ${number(checkpoint.step)}`, "rewind-advised"),
  );
}

export function drawFailure(run, actions) {
  const attempt = run.attempts.at(-1);
  const { ending } = attempt;
  fill("failure", [ending, run.advice, run.divergence, actions.inputs], () => {
    if (run.status !== "failed") return null;
    return h(
      "div.card.alarm",
      h("h2", `Attempt ${attempt.number} failed: ${ending.cause.replaceAll("_", " ")}${where(run, ending)}`),
      h("p.message", ending.message),
      details(ending, "failure-details"),
      adviceText(run.advice),
      rewindButton(run, actions),
    );
  });
}

export function drawDivergence(run, actions) {
  fill("divergence", [run.divergence, actions.inputs], () => {
    if (run.divergence === null || run.status === "failed") return null;
    const { metric, step, advice } = run.divergence;
    const heading = h("h2", `Diverged at ${run.unit} ${number(step)}: ${metric} is NaN or infinite`);
    return h("div.card.alarm", heading, adviceText(advice), rewindButton(run, actions));
  });
}
