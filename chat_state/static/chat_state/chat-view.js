// The widget's elements: the history, and the box in which a message is written.

// From [tag, attributes, ...children]. A string is always text.
function build(node) {
  if (!Array.isArray(node)) return node;
  const [tag, attributes, ...children] = node;
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(build(child));
  return element;
}

const button = (label, onclick, attributes = {}) =>
  Object.assign(build(["button", { type: "button", ...attributes }, label]), { onclick });
const chip = (state, ...children) => build(["span", { class: `chat-chip chat-${state}` }, ...children]);
const note = (text) => build(["p", { class: "chat-note" }, text]);

// Only when it differs, or a screen reader would read it again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export class History {
  #items = new Map(); // By key: each item's element, and its details as they are shown.
  #unsent = new Map(); // By request: its element, and the refusal that it shows.
  #part;
  #word;
  #actions;

  /** `actions` are what its buttons do: `click(token)`, and `retry`, `edit` and `discard` of a request. */
  constructor(part, word, actions) {
    [this.#part, this.#word, this.#actions] = [part, word, actions];
  }

  hasMessage(id) {
    return this.#items.has(`user:${id}`);
  }

  clear() {
    this.show({ order: [], changed: [] });
    this.showUnsent([]);
    setText(this.#part(".chat-announcer"), "");
  }

  scrollToEnd() {
    this.#part(".chat-history").scrollTop = this.#part(".chat-history").scrollHeight;
  }

  /** Makes changes, and keeps the reader's place: the end, or the message that they are reading. */
  keepingPlace(change) {
    const [history, list] = [this.#part(".chat-history"), this.#part(".chat-items")];
    const fromEnd = history.scrollHeight - history.scrollTop;
    const [wasAtEnd, first] = [fromEnd - history.clientHeight < 40, list.firstChild];
    change();
    if (wasAtEnd) this.scrollToEnd();
    else if (first?.isConnected && first !== list.firstChild) history.scrollTop = history.scrollHeight - fromEnd;
  }

  show({ order, changed }, mayAnnounce) {
    for (const item of changed) this.#showItem(item, mayAnnounce && item.key === (order ?? [item.key]).at(-1));
    if (order) this.#arrange(this.#part(".chat-items"), this.#items, order);
  }

  /** The messages that the server has not sent back. */
  showUnsent(requests) {
    for (const request of requests) {
      const [shown, { refusal }] = [this.#unsent.get(request), request];
      if (shown && shown.refusal === refusal) continue;
      shown?.element.remove();
      this.#unsent.set(request, { element: this.#newUnsent(request), refusal });
    }
    this.#arrange(this.#part(".chat-outbox"), this.#unsent, requests);
  }

  // It moves as few as it can, so that focus and selection stay.
  #arrange(list, items, order) {
    const wanted = new Set(order);
    for (const [key, { element }] of items) {
      if (!wanted.has(key)) items.delete(key) && element.remove();
    }
    let next = list.firstChild;
    for (const { element } of order.map((key) => items.get(key))) {
      if (element === next) next = next.nextSibling;
      else list.insertBefore(element, next);
    }
  }

  #newItem(isUser) {
    const speaker = ["span", { class: "chat-speaker" }, this.#word(isUser ? "you" : "assistant")];
    const parts = ["before", "text", "after"].map((name) => ["div", { class: `chat-${name}`, dir: "auto" }]);
    return build(["li", { class: isUser ? "chat-user" : "chat-bot" }, speaker, ...parts]);
  }

  #newUnsent(request) {
    const element = this.#newItem(true);
    const [, before, text, after] = element.children;
    before.append(...request.files.map(({ name }) => chip("file", name)));
    if (request.body.text) text.append(build(["p", { class: "plain" }, request.body.text]));
    if (request.refusal) {
      element.classList.add("chat-refused");
      const buttons = ["retry", "edit", "discard"].map((name) => button(this.#word(name), () => this.#actions[name](request)));
      after.append(note(this.#word("not sent", request.refusal)), ...buttons);
    }
    return element;
  }

  #showItem({ key, kept, blocks, reasoning, contents, ...details }, isNews) {
    if (!this.#items.has(key)) this.#items.set(key, { element: this.#newItem(key.startsWith("user:")) });
    const item = this.#items.get(key);
    const [before, text, after] = [...item.element.children].slice(-3);
    this.#showReasoning(item.element, reasoning);
    blocks.map(build).forEach((block, number) => {
      const old = text.children[kept + number];
      if (!old?.isEqualNode(block)) old ? old.replaceWith(block) : text.append(block);
    });
    while (text.children.length > kept + blocks.length) text.lastChild.remove();
    item.contents = contents ?? item.contents; // They come only when they have changed.
    const shown = JSON.stringify([details, item.contents]);
    if (item.details === shown) return;
    item.details = shown;
    item.element.setAttribute("aria-busy", details.is_whole === false);
    const old = [...before.querySelectorAll(".chat-tool")];
    const focused = old.findIndex((each) => each.contains(document.activeElement));
    before.replaceChildren(...this.#before(details, item.contents));
    before.querySelectorAll(".chat-tool").forEach((folded, number) => {
      folded.open = old[number]?.open;
      if (number === focused) folded.firstChild.focus({ preventScroll: true });
    });
    after.replaceChildren(...this.#after(details));
    if (isNews && details.is_whole) setText(this.#part(".chat-announcer"), text.textContent);
  }

  // The element stays while its text grows, so that it stays open if the user has opened it.
  #showReasoning(element, reasoning) {
    let folded = element.querySelector(":scope > .chat-reasoning");
    if (!reasoning) return folded?.remove();
    if (!folded) {
      const summary = ["summary", {}, this.#word("reasoning")];
      folded = build(["details", { class: "chat-reasoning" }, summary, ["p", { dir: "auto" }]]);
      element.firstChild.after(folded);
    }
    setText(folded.lastChild, reasoning);
  }

  #before({ tools = [], files = [], was_interrupted }, contents = []) {
    return [
      ...(was_interrupted ? [note(this.#word("interrupted"))] : []),
      ...tools.map((tool, number) => this.#tool(tool, contents[number])),
      ...files.map((name) => chip("file", name)),
    ];
  }

  #tool({ name, state }, contents = {}) {
    const label = chip(state, this.#word(`tool ${state}`, name));
    const parts = Object.entries(contents).flatMap(([kind, text]) => [note(this.#word(kind)), ["pre", { tabindex: 0 }, text]]);
    return parts.length ? build(["details", { class: "chat-tool" }, ["summary", {}, label], ...parts]) : label;
  }

  #after({ buttons = [], outcome, chosen, is_stopped }) {
    const named = (label) => (["approve", "deny"].includes(label) ? this.#word(label) : label);
    const ending = is_stopped ? this.#word("stopped") : outcome && this.#word(outcome, named(chosen));
    if (ending) return [note(ending)];
    return buttons.map(({ label, token }, number) =>
      button(named(label), () => this.#actions.click(token), { class: number ? "" : "chat-primary" }));
  }
}

/** Its draft is `{text, files}`, and each file is `{name, content}`. */
export class Box {
  #files = [];
  #textarea;
  #attached;
  #word;
  #actions;

  /** `actions` are `send(draft)`, `change(draft)` and `removeFile(file)`. */
  constructor(part, word, actions) {
    [this.#textarea, this.#attached, this.#word, this.#actions] = [part("textarea"), part(".chat-attached"), word, actions];
    const [form, picker] = [part("form"), part("[type=file]")];
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.isEmpty) return;
      const { draft } = this;
      this.clear();
      actions.send(draft);
    };
    this.#textarea.oninput = () => actions.change(this.draft);
    this.#textarea.onkeydown = (event) => {
      // Safari ends a composition before the Enter that confirms it, and gives that key the code 229.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      event.preventDefault();
      form.requestSubmit();
    };
    part(".chat-attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.add({ files: [...picker.files].map((content) => ({ name: content.name, content })) });
      picker.value = "";
    };
  }

  get draft() {
    return { text: this.#textarea.value, files: this.#files };
  }

  get isEmpty() {
    return !this.#textarea.value.trim() && !this.#files.length;
  }

  focus() {
    this.#textarea.focus({ preventScroll: true });
  }

  clear() {
    this.#textarea.value = "";
    this.#setFiles([]);
  }

  /** Puts text before what is there, and adds files. */
  add({ text = "", files = [] }) {
    if (text) this.#textarea.value = [text, this.#textarea.value].filter(Boolean).join("\n\n");
    this.#setFiles([...this.#files, ...files]);
  }

  #setFiles(files) {
    this.#files = files;
    this.#attached.replaceChildren(...files.map((file) => {
      const remove = () => {
        this.#setFiles(this.#files.filter((each) => each !== file));
        this.#actions.removeFile(file);
        this.focus();
      };
      return chip("picked", file.name, button("", remove, { "aria-label": this.#word("remove", file.name) }));
    }));
    this.#actions.change(this.draft);
  }
}
