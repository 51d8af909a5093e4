// Makes the widget's elements. Nothing here parses HTML.

const SVG = "http://www.w3.org/2000/svg";
const THUMB = "M3 9h3v8H3zM6 10l3-7c2 0 2.5 1.5 2 3l-.5 2H16c1 0 1.5 1 1.2 2l-1.7 6c-.2.6-.7 1-1.5 1H6";
const ICONS = {
  copy: "M7 7h10v10H7zM13 7V3H3v10h4",
  edit: "M3 17l1-4 9.5-9.5 3 3L7 16zM11.5 5.5l3 3",
  again: "M16.5 10a6.5 6.5 0 1 1-2-4.7L17 7.5M17 3v4.5h-4.5",
  good: THUMB,
  bad: THUMB, // The style sheet turns it over.
  delete: "M3 5.5h14M7.5 5.5V3h5v2.5M5 5.5L6 17h8l1-11.5",
};

/** From `[tag, attributes, ...children]`. A string is always text. */
export function build(node) {
  if (!Array.isArray(node)) return node;
  const [tag, attributes, ...children] = node;
  const element = ["svg", "path"].includes(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(build(child));
  return element;
}

export const button = (label, onclick, attributes = {}) =>
  Object.assign(build(["button", { type: "button", ...attributes }, label]), { onclick });

export function iconButton(icon, label, onclick) {
  const picture = ["svg", { viewBox: "0 0 20 20", "aria-hidden": true }, ["path", { d: ICONS[icon] }]];
  return button(picture, onclick, { class: `chat-icon chat-icon-${icon}`, "aria-label": label, title: label });
}

/** Only when it differs, or a screen reader would read it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Safari ends a composition before the Enter that confirms it, and gives that key the code 229. */
export const isSubmitKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;

/**
 * Puts a small form at the end of `parent`, and gives its text, or null if it is cancelled.
 * With no `value` it has no field, and only asks whether to go on. `more` are further elements.
 */
export function ask(parent, { label, value, maxlength, isSelected, confirm, cancel, more = [] }) {
  parent.querySelector(":scope > .chat-ask")?.reset();
  const opener = document.activeElement;
  const field = value === undefined ? ["p", {}, label] : ["textarea", { rows: 1, dir: "auto", "aria-label": label, placeholder: label, maxlength }, value];
  const buttons = [["button", { type: "reset" }, cancel], ["button", { class: "chat-primary" }, confirm]];
  const form = parent.appendChild(build(["form", { class: "chat-ask", "aria-label": label, autocomplete: "off" }, field, ...more, ...buttons]));
  const box = form.querySelector("textarea");
  (box ?? form.elements[0]).focus();
  box?.setSelectionRange(isSelected ? 0 : value.length, value.length);
  form.scrollIntoView({ block: "nearest" });
  form.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) form.reset();
    if (event.target !== box || !isSubmitKey(event)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return new Promise((resolve) => {
    form.onsubmit = form.onreset = (event) => {
      event.preventDefault();
      form.remove();
      opener?.focus({ preventScroll: true });
      resolve(event.type === "submit" ? (box?.value ?? "") : null);
    };
  });
}
