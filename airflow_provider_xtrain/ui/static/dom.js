// Elements are only ever built here, from text nodes, so that nothing a user wrote is parsed as HTML.

const COPIED_FOR_MS = 1500;

/** Builds an element: `h("td.number", {title: "…"}, "text", child)`. Children that are null or false are left out. */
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

export const button = (label, properties) => h("button.action", { type: "button", ...properties }, label);

export const badge = (text, tone = text) => h(`span.badge.${tone.split(" ")[0]}`, text.replaceAll("_", " "));

export const statusCell = ({ status, error }) => [badge(status), error && h("span.error", { title: error }, error)];

/** A table in a card that scrolls. `above` goes inside the card too. */
export function tableCard(id, headings, rows, above = null) {
  const head = headings && h("thead", h("tr", headings));
  return h("div.card.scroll", { id }, above, h("table", head, h("tbody", rows)));
}

const lastMarkup = new Map();

/**
 * Replaces an element's children if their markup has changed, and keeps what was opened, scrolled or focused.
 * What a handler acts on must therefore show in the markup. `defaultChecked` does, and `checked` does not.
 */
export function fill(id, ...children) {
  const content = h("div", children);
  const markup = content.innerHTML;
  if (lastMarkup.get(id) === markup) return;
  lastMarkup.set(id, markup);
  const section = document.getElementById(id);
  const before = [...section.querySelectorAll("[id]")].map((element) => ({
    id: element.id,
    open: element.open,
    top: element.scrollTop,
    left: element.scrollLeft,
    focused: element === document.activeElement,
  }));
  section.replaceChildren(...content.childNodes);
  for (const { id, open, top, left, focused } of before) {
    const element = document.getElementById(id);
    if (element === null) continue;
    if (open !== undefined) element.open = open;
    if (top || left) element.scrollTo(left, top);
    if (focused) element.focus({ preventScroll: true });
  }
}

export function copyButton(text, label = "Copy") {
  const element = button(label, { title: text, ariaLabel: `Copy ${text}` });
  element.onclick = async () => {
    const copied = await copy(text);
    element.textContent = copied ? "Copied" : "Not copied";
    setTimeout(() => element.replaceChildren(label), COPIED_FOR_MS);
  };
  return element;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch (error) {
    console.debug("Browsers have no clipboard API on plain HTTP.", error);
    const field = h("textarea.offstage", { value: text });
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

/** Shows a URI. Where there is no room its start is cut, because its end tells it from others. */
export const uri = (text) => h("div.uri", h("code", { title: text }, h("bdi", { dir: "ltr" }, text)), copyButton(text));
