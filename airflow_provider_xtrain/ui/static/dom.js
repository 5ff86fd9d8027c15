// Elements are only ever built here, from text nodes, so that nothing a user wrote is parsed as HTML.

/** `h("td.number", {title: "…"}, "text", child)`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const drawnFrom = new Map();

/** Draws a section again only if its data changed, and keeps what the reader had opened, scrolled or focused. */
export function fill(id, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(id) === text) return;
  drawnFrom.set(id, text);
  const section = document.getElementById(id);
  const named = () => [...section.querySelectorAll("[id]")];
  const before = new Map(
    named().map((one) => [one.id, [one.open, one.scrollTop, one.scrollLeft, one === document.activeElement]]),
  );
  section.replaceChildren(...h("div", draw()).childNodes);
  for (const one of named().filter(({ id }) => before.has(id))) {
    const [open, top, left, focused] = before.get(one.id);
    if (open !== undefined) one.open = open;
    if (top || left) one.scrollTo(left, top);
    if (focused) one.focus({ preventScroll: true });
  }
}

export function copyButton(text) {
  const button = h("button.copy", { type: "button", ariaLabel: `Copy ${text}` }, "Copy");
  button.onclick = async () => {
    button.textContent = (await copy(text)) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Browsers have no clipboard API on plain HTTP.
    const field = document.body.appendChild(h("textarea.offstage", { value: text }));
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

/** A URI whose start gives way when there is no room, as its end is what tells it from others. */
export const uri = (text) => h("div.uri", h("code", { title: text }, h("bdi", { dir: "ltr" }, text)), copyButton(text));
