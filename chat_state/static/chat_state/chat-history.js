// The messages of the open chat.

const { ask, build, button, iconButton, setText } = await import(document.querySelector('script[data-chat-module="elements"]').src);
const { fileChip, storedFile } = await import(document.querySelector('script[data-chat-module="files"]').src);
const { showCards, showSources } = await import(document.querySelector('script[data-chat-module="parts"]').src);

const NEAR_THE_END = 40;
const MAX_TEXT = 100_000;
const MAX_COMMENT = 5000;

const chip = (state, ...children) => build(["span", { class: `chat-chip chat-${state}` }, ...children]);
const note = (text) => build(["p", { class: "chat-note" }, text]);

export class History {
  #items = new Map(); // By key: each item's element, and its details as they are shown.
  #unsent = new Map(); // By request: its element, and the refusal that it shows.
  #part;
  #word;
  #actions;
  #renderers = {};
  #height = 0; // Of the history, before the box below it grew.

  /**
   * `actions` are what its buttons do: `click(token)`, `again()`, `change(id, text, files)`, `rate(id, score, comment)`,
   * and `retry`, `edit` and `discard` of a request.
   */
  constructor(part, word, actions) {
    [this.#part, this.#word, this.#actions] = [part, word, actions];
    const history = part(".chat-history");
    new ResizeObserver(() => {
      this.keepingPlace(() => (this.#height = history.clientHeight));
    }).observe(history);
  }

  get renderers() {
    return this.#renderers;
  }

  set renderers(renderers) {
    this.#renderers = renderers ?? {};
    this.keepingPlace(() => this.#items.forEach((item) => this.#showCards(item)));
  }

  hasMessage(id) {
    return this.#items.has(`user:${id}`);
  }

  clear() {
    this.show({ order: [], changed: [] });
    this.showUnsent([]);
  }

  scrollToEnd() {
    this.#part(".chat-history").scrollTop = this.#part(".chat-history").scrollHeight;
  }

  /** Makes changes, and keeps the reader's place: the end, or the message that they are reading. */
  keepingPlace(change) {
    const [history, list] = [this.#part(".chat-history"), this.#part(".chat-items")];
    const fromEnd = history.scrollHeight - history.scrollTop;
    const [wasAtEnd, first] = [fromEnd - Math.max(history.clientHeight, this.#height) < NEAR_THE_END, list.firstChild];
    change();
    if (wasAtEnd) this.scrollToEnd();
    else if (first?.isConnected && first !== list.firstChild) history.scrollTop = history.scrollHeight - fromEnd;
  }

  show({ order, changed }, mayAnnounce) {
    for (const item of changed) this.#showItem(item, mayAnnounce && item.key === (order ?? [item.key]).at(-1));
    if (order?.length === 0) setText(this.#part(".chat-announcer"), "");
    if (order) this.#arrange(this.#part(".chat-items"), this.#items, order);
  }

  /** The messages that the server has not sent back. */
  showUnsent(requests) {
    for (const request of requests) {
      const { refusal, files } = request;
      const [shown, isUploading] = [this.#unsent.get(request), !refusal && files.some(({ url }) => !url)];
      if (!shown || shown.refusal !== refusal || shown.isUploading !== isUploading) {
        shown?.element.remove();
        this.#unsent.set(request, { element: this.#newUnsent(request, isUploading), refusal, isUploading });
      }
      this.#unsent.get(request).element.querySelectorAll("progress").forEach((bar, at) => (bar.value = files[at].url ? 1 : (files[at].progress ?? 0)));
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

  #newStored(key) {
    const [speaker, id] = [key.split(":", 1)[0], key.slice(key.indexOf(":") + 1)];
    const element = this.#newItem(speaker === "user");
    const text = element.querySelector(".chat-text");
    if (speaker === "bot") text.after(build(["div", { class: "chat-cards" }]), build(["ul", { class: "chat-sources", "aria-label": this.#word("sources") }]));
    const icon = (name, onclick) => iconButton(name, this.#word(`${name} message`), onclick);
    const copy = async () => {
      await navigator.clipboard.writeText(text.innerText);
      setText(this.#part(".chat-announcer"), this.#word("copied"));
    };
    const own = speaker === "user"
      ? [icon("edit", () => this.#edit(element, id, text.textContent))]
      : [icon("good", () => this.#rate(element, id, 1)), icon("bad", () => this.#rate(element, id, -1)), icon("again", this.#actions.again)];
    // Only a secure page has the clipboard.
    element.append(build(["div", { class: "chat-actions" }, ...(navigator.clipboard ? [icon("copy", copy)] : []), ...own]));
    return element;
  }

  #ask(element, name, value, maxlength, more) {
    return ask(element, { label: this.#word(name), value, maxlength, more, confirm: this.#word(`send ${name}`), cancel: this.#word("cancel") });
  }

  async #edit(element, id, old) {
    const stored = this.#items.get(`user:${id}`).files.filter(({ url }) => url);
    const files = new Set(stored);
    const chips = stored.map((file) => fileChip(file, "picked", button("", ({ target }) => {
      files.delete(file);
      target.form.elements[0].focus();
      target.parentElement.remove();
    }, { "aria-label": this.#word("remove", file.name) })));
    const text = await this.#ask(element, "new text", old, MAX_TEXT, chips);
    const isChanged = text !== null && (text !== old || files.size < stored.length);
    if (isChanged && (text.trim() || files.size)) this.#actions.change(id, text, [...files]);
  }

  // The score is sent at once, since most people write no comment. A second press takes it back.
  async #rate(element, id, pressed) {
    const score = element.querySelector(`.chat-icon-${pressed > 0 ? "good" : "bad"}`).ariaPressed === "true" ? null : pressed;
    element.querySelector(":scope > .chat-ask")?.reset();
    this.#showScore(element, score);
    this.#actions.rate(id, score);
    const comment = score === -1 && (await this.#ask(element, "comment", "", MAX_COMMENT));
    if (comment) this.#actions.rate(id, score, comment);
  }

  #showScore(element, score) {
    element.querySelector(".chat-icon-good")?.setAttribute("aria-pressed", score === 1);
    element.querySelector(".chat-icon-bad")?.setAttribute("aria-pressed", score === -1);
  }

  #newUnsent(request, isUploading) {
    const element = this.#newItem(true);
    const [, before, text, after] = element.children;
    const bar = (name) => (isUploading ? [["progress", { "aria-label": this.#word("uploading", name) }]] : []);
    before.append(...request.files.map((file) => fileChip(file, "file", ...bar(file.name))));
    if (isUploading) after.append(button(this.#word("cancel"), () => this.#actions.edit(request)));
    if (request.body.text) text.append(build(["p", { class: "plain" }, request.body.text]));
    if (request.refusal) {
      element.classList.add("chat-refused");
      const buttons = ["retry", "edit", "discard"].map((name) => button(this.#word(name), () => this.#actions[name](request)));
      after.append(note(this.#word("not sent", request.refusal)), ...buttons);
    }
    return element;
  }

  #showItem({ key, kept, blocks, reasoning, contents, cards, sources, ...details }, isNews) {
    if (!this.#items.has(key)) this.#items.set(key, { element: this.#newStored(key) });
    const item = this.#items.get(key);
    const [before, text, after, tools] = ["before", "text", "after", "actions"].map((name) => item.element.querySelector(`:scope > .chat-${name}`));
    this.#showReasoning(item.element, reasoning);
    blocks.map(build).forEach((block, number) => {
      const old = text.children[kept + number];
      if (!old?.isEqualNode(block)) old ? old.replaceWith(block) : text.append(block);
    });
    while (text.children.length > kept + blocks.length) text.lastChild.remove();
    // These come only when they have changed.
    Object.assign(item, { files: details.files, contents: contents ?? item.contents, cards: cards ?? item.cards });
    if (cards) this.#showCards(item);
    if (sources) showSources(item.element.querySelector(":scope > .chat-sources"), sources);
    const shown = JSON.stringify([details, item.contents]);
    if (item.details === shown) return;
    item.details = shown;
    item.element.setAttribute("aria-busy", details.is_whole === false);
    tools.hidden = details.is_stored === false;
    item.element.classList.toggle("chat-staff", Boolean(details.author));
    if (details.author) setText(item.element.querySelector(".chat-speaker"), details.author);
    this.#showScore(tools, details.score);
    const old = [...before.querySelectorAll(".chat-tool")];
    const focused = old.findIndex((each) => each.contains(document.activeElement));
    before.replaceChildren(...this.#before(details, item.contents));
    before.querySelectorAll(".chat-tool").forEach((folded, number) => {
      folded.open = old[number]?.open;
      if (number === focused) folded.firstChild.focus({ preventScroll: true });
    });
    after.replaceChildren(...this.#after(details));
    if (isNews && details.is_whole) setText(this.#part(".chat-announcer"), [text, ...text.nextSibling.children].map((each) => each.innerText).join(" ").trim());
  }

  #showCards({ element, cards }) {
    if (cards) showCards(element.querySelector(":scope > .chat-cards"), cards, this.#renderers);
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
      ...files.map(storedFile),
    ];
  }

  #tool({ name, state }, contents = {}) {
    const label = chip(state, this.#word(`tool ${state}`, name));
    const parts = Object.entries(contents).flatMap(([kind, text]) => [note(this.#word(kind)), ["pre", { tabindex: 0 }, text]]);
    return parts.length ? build(["details", { class: "chat-tool" }, ["summary", {}, label], ...parts]) : label;
  }

  #after({ buttons = [], outcome, chosen, is_stopped, has_failed }) {
    const named = (label) => (["approve", "deny"].includes(label) ? this.#word(label) : label);
    const ending = is_stopped || has_failed ? this.#word(is_stopped ? "stopped" : "failed") : outcome && this.#word(outcome, named(chosen));
    if (ending) return [note(ending)];
    return buttons.map(({ label, token }, number) =>
      button(named(label), () => this.#actions.click(token), { class: number ? "" : "chat-primary" }));
  }
}
