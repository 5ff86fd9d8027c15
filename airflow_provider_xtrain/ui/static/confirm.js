// The dialog that asks before an action, and stays open to say why if the action fails.

import { button, h } from "./dom.js";

/** `act` returns a sentence if it failed. */
export function confirmThen({ title, effects, warning, verb, act }) {
  const openerId = document.activeElement.id;
  const trouble = h("p.notice", { role: "alert", hidden: true });
  const cancel = button("Cancel", { autofocus: true, onclick: () => dialog.close() });
  const confirm = h("button.action.primary", { type: "button" }, verb);
  const dialog = h(
    "dialog",
    { ariaLabel: title },
    h("h2", title),
    h(
      "ul",
      effects.map((effect) => h("li", effect)),
    ),
    warning && h("p.notice", warning),
    trouble,
    h("div.buttons", cancel, confirm),
  );
  confirm.onclick = async () => {
    confirm.disabled = true;
    const failure = await act();
    if (!failure) {
      dialog.close();
      return;
    }
    trouble.textContent = failure;
    trouble.hidden = false;
    cancel.textContent = "Close";
    cancel.focus();
  };
  dialog.onclose = () => {
    dialog.remove();
    document.getElementById(openerId)?.focus(); // a refresh may have replaced the button that opened it
  };
  document.body.append(dialog);
  dialog.showModal();
}

export function showFailure(title, reason) {
  const close = button("Close", { onclick: () => dialog.close() });
  const dialog = h("dialog", { ariaLabel: title }, h("h2", title), h("p.notice", reason), h("div.buttons", close));
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}
