// The dialog that asks before an action, and stays open to say why if the action fails.

import { button, h } from "./dom.js";

function showDialog(title, content, buttons) {
  const openerId = document.activeElement.id;
  const dialog = h("dialog", { ariaLabel: title }, h("h2", title), content, h("div.buttons", buttons));
  dialog.onclose = () => {
    dialog.remove();
    document.getElementById(openerId)?.focus(); // a refresh may have replaced the button that opened it
  };
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** `act` returns a sentence if it failed. */
export function confirmThen({ title, effects, warning, verb, act }) {
  const items = effects.map((effect) => h("li", effect));
  const trouble = h("p.notice", { role: "alert", hidden: true });
  const cancel = button("Cancel", { autofocus: true, onclick: () => dialog.close() });
  const confirm = h("button.action.primary", { type: "button" }, verb);
  const dialog = showDialog(title, [h("ul", items), warning && h("p.notice", warning), trouble], [cancel, confirm]);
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
}

export function showFailure(title, reason) {
  const dialog = showDialog(title, h("p.notice", reason), button("Close", { onclick: () => dialog.close() }));
}
