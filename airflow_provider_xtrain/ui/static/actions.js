// The buttons that act on a run. Each says what will happen, and asks first.

import { ask, clearTask, linkToRuns, markFailed, trainingAddress } from "./airflow.js";
import { confirmThen, showFailure } from "./confirm.js";
import { button, fill, h } from "./dom.js";
import { bytes, listed, stepText } from "./format.js";

const CLEARS = "The task and those downstream of it are cleared.";

export class Actions {
  /** `refresh` is called after each action. Set `run`, `mayEdit` and `taskIsOver` before drawing. */
  constructor(task, refresh) {
    this.task = task;
    this.refresh = refresh;
  }

  draw() {
    const { is_live, status, trials, stages, resumes_from, undo_to } = this.run;
    const isSingle = trials === null && stages.length === 0;
    const canFinish =
      isSingle && (is_live || resumes_from !== null) && !["finished", "finishing", "stopping"].includes(status);
    const buttons = [
      is_live && button("Stop", { id: "stop", onclick: () => this.stop() }),
      canFinish && button("Finish early", { id: "finish", onclick: () => this.finish() }),
      undo_to !== null && button("Undo rewind", { id: "undo", onclick: () => this.unlessLive(() => this.undo()) }),
    ];
    const readOnly = h("small", "To act on this run, you need permission to edit this DAG's task instances.");
    fill("actions", this.mayEdit ? buttons : readOnly, linkToRuns(this.task.dag_id, "Compare with other runs"));
  }

  /** For what a live run refuses. While the run is live, this offers the stop that must come first. */
  unlessLive(act) {
    if (this.run.is_live) this.stop("The run must be stopped first. Then choose this again.");
    else act();
  }

  rewindButton(checkpoint, label, id) {
    const onclick = () => this.unlessLive(() => this.rewind(checkpoint));
    return this.mayEdit && this.run.trials === null && button(label, { id, value: checkpoint.name, onclick });
  }

  checkpointButtons(checkpoint) {
    const { name, is_protected_by_user } = checkpoint;
    const protect = () => (is_protected_by_user ? this.unprotect(checkpoint) : this.protect(checkpoint));
    return [
      this.rewindButton(checkpoint, "Rewind", `rewind-${name}`),
      this.mayEdit &&
        button(is_protected_by_user ? "Unprotect" : "Protect", { id: `protect-${name}`, onclick: protect }),
      button("Download", { id: `download-${name}`, onclick: () => this.download(checkpoint) }),
    ];
  }

  address(action, checkpoint) {
    const query = [];
    if (checkpoint) query.push(["checkpoint", checkpoint.name]);
    if (this.run.stage) query.push(["stage", this.run.stage]);
    return trainingAddress(this.task, `/${action}`, query);
  }

  /** Returns a function that acts on the run. That returns a sentence if it failed. */
  request(action, checkpoint = null) {
    const address = this.address(action, checkpoint);
    return async () => {
      const { trouble } = await ask(address, { method: "POST" });
      this.refresh();
      return trouble;
    };
  }

  thenClear(act) {
    return async () => {
      const failure = await act();
      if (failure) return failure;
      const { trouble } = await clearTask(this.task);
      this.refresh();
      return trouble && `The run was changed, but its task was not cleared. ${trouble} Clear it yourself.`;
    };
  }

  /** The task is marked before the job is asked to end, because Airflow would otherwise start a retry. */
  afterMarkingFailed(act) {
    return async () => {
      const { trouble } = await markFailed(this.task);
      return trouble ?? act();
    };
  }

  stop(warning = null) {
    const effects = ["The job makes a last save if its code can save on request, commits what it is saving, and ends."];
    let act = this.request("stop");
    if (!this.taskIsOver) {
      effects.push("The task is marked as failed, so Airflow does not retry it.");
      act = this.afterMarkingFailed(act);
    }
    effects.push("The checkpoints stay, and a clear resumes the run.");
    confirmThen({ title: "Stop this run?", effects, warning, verb: "Stop", act });
  }

  finish() {
    const effects = ["Code after the training loop does not run."];
    let act = this.request("finish");
    if (this.run.is_live) {
      effects.unshift(
        "The job makes a last save, or ends at its last checkpoint.",
        "The task succeeds, and those downstream run.",
      );
    } else {
      effects.unshift(
        `The result names the checkpoint of ${stepText(this.run, this.run.resumes_from)}.`,
        `${CLEARS} It then succeeds.`,
      );
      act = this.thenClear(act);
    }
    const warning = this.run.divergence && "This run has diverged, so its last checkpoint is probably of no use.";
    confirmThen({ title: "Finish this run early?", effects, warning, verb: "Finish", act });
  }

  rewind(checkpoint) {
    const metrics = listed(checkpoint.metrics);
    const step = stepText(this.run, checkpoint.step);
    const effects = [
      `Training goes on from ${step}${metrics && `, which has ${metrics}`}.`,
      CLEARS,
      "Later checkpoints are abandoned. You can undo this until xtrain prune deletes them.",
    ];
    let warning = null;
    if (this.run.divergence)
      warning = "With the same settings it may diverge again. Change them first, and name them in may_change.";
    if (!checkpoint.is_sound) warning = "This checkpoint's loss is not finite, or far above that of earlier ones.";
    const act = this.thenClear(this.request("rewind", checkpoint));
    confirmThen({ title: `Rewind to ${step}?`, effects, warning, verb: "Rewind and clear", act });
  }

  undo() {
    const effects = [
      `The checkpoints up to ${stepText(this.run, this.run.undo_to)} come back, with their curves.`,
      "What was trained since the rewind is abandoned, with any result.",
      `The task stays as it is. A clear resumes the run from ${stepText(this.run, this.run.undo_to)}.`,
    ];
    confirmThen({ title: "Undo the last rewind?", effects, verb: "Undo", act: this.request("undo_rewind") });
  }

  protect(checkpoint) {
    const effects = ["Retention, keep_runs and xtrain prune leave it and its run, until it is unprotected."];
    const title = `Protect the checkpoint of ${stepText(this.run, checkpoint.step)}?`;
    confirmThen({ title, effects, verb: "Protect", act: this.request("protect", checkpoint) });
  }

  unprotect(checkpoint) {
    const effects = ["Retention, keep_runs and xtrain prune may then delete it."];
    const title = `Unprotect the checkpoint of ${stepText(this.run, checkpoint.step)}?`;
    confirmThen({ title, effects, verb: "Unprotect", act: this.request("unprotect", checkpoint) });
  }

  download(checkpoint) {
    const effects = [
      `Its ${bytes(checkpoint.bytes)} pass through Airflow's API server, as a tar file, and are verified.`,
    ];
    const title = `Download the checkpoint of ${stepText(this.run, checkpoint.step)}?`;
    const address = this.address("download", checkpoint);
    confirmThen({ title, effects, verb: "Download", act: () => startDownload(address) });
  }
}

/** A form makes the browser stream the file to disk. Its hidden frame gets a document only if the server refuses. */
function startDownload(address) {
  const frame = document.querySelector("iframe[name=download]");
  frame.onload = () => {
    const reason = frame.contentDocument?.body.textContent.match(/"detail":"(.*)"/)?.[1];
    showFailure("The download failed", reason ?? "Airflow refused it.");
  };
  const form = h("form", { method: "POST", action: address, target: frame.name });
  document.body.append(form);
  form.submit();
  form.remove();
}
