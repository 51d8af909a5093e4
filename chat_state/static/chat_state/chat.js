// The widget of {% chat %}. It shows what the server sends, and keeps no history of its own.
const PAGE = 100;
const MOST = 5000;
const RECONNECT_AFTER = 1500;
const UNDER_WAY = ["waiting", "running", "retrying"];

const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// From [tag, attributes, ...children]. A string is always text.
function build(node) {
  if (!Array.isArray(node)) return node;
  const [tag, attributes, ...children] = node;
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(build(child));
  return element;
}

// Only when it differs, or a screen reader would read it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) if (frame.startsWith("data: ")) yield JSON.parse(frame.slice(6));
  }
}

function encode(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onerror: reject });
    const media_type = file.type || "application/octet-stream";
    reader.onload = () => resolve({ name: file.name, media_type, url: reader.result });
    reader.readAsDataURL(file);
  });
}

class Chat extends HTMLElement {
  #items = new Map(); // By key: each item's element, and its details as they are shown.
  #outbox = []; // Requests that the server has not confirmed. Each keeps its id until it has.
  #accepted = []; // Messages that it has confirmed, and not sent back yet.
  #count = PAGE;
  #status = {};
  #options;
  #key;
  #tag;
  #connection;
  #isPosting = false;
  #isOffline = false;

  connectedCallback() {
    this.#options = JSON.parse(this.dataset.options);
    const [text, picker] = [this.#part("textarea"), this.#part("[type=file]")];
    const showFiles = () => setText(this.#part(".chat-attached"), [...picker.files].map((f) => f.name).join(", "));
    this.#part("form").onsubmit = async (event) => {
      event.preventDefault();
      const [words, files] = [text.value, [...picker.files]];
      if (!words.trim() && !files.length) return;
      text.value = picker.value = "";
      showFiles();
      this.send(words, { files: files.length ? await Promise.all(files.map(encode)) : [] });
    };
    text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      text.form.requestSubmit();
    };
    picker.onchange = showFiles;
    this.#part(".chat-attach").onclick = () => picker.click();
    this.#part(".chat-stop").onclick = () => this.#status.stop.forEach((turn) => this.#queue("stop", { turn }));
    this.#part(".chat-again").onclick = () => this.#queue("send", { ...this.#status.again, again: true });
    this.#part(".chat-earlier").onclick = () => {
      this.#count = Math.min(this.#count * 2, MOST);
      this.#connect();
    };
    document.addEventListener("visibilitychange", this);
    this.#connect();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this);
    this.#connection.abort();
  }

  handleEvent() {
    this.#connect();
  }

  /** Send a message as the user. The same id is the same message. */
  send(text, { id = newId(), files = [] } = {}) {
    this.#queue("send", { id, text, files });
    this.#part(".chat-history").scrollTop = this.#part(".chat-history").scrollHeight;
  }

  #part(selector) {
    return this.querySelector(selector);
  }

  #word(name, value) {
    return (this.#options.words[name] ?? "").replace("{}", () => value);
  }

  // Reading

  // A hidden tab gives its connection up, since a browser allows a site only a few.
  async #connect() {
    this.#connection?.abort();
    const { signal } = (this.#connection = new AbortController());
    for (; !signal.aborted && !document.hidden; await pause(RECONNECT_AFTER)) {
      try {
        const query = new URLSearchParams({ count: this.#count, seen: this.#tag ?? "" });
        const response = await fetch(`${this.#options.url}events?${query}`, { signal });
        if (response.status >= 500) throw new Error(response.statusText);
        this.#setOffline(false);
        if (!response.ok) return await this.#complain(response);
        for await (const view of eventsOf(response)) if (!signal.aborted) this.#show(view);
      } catch {
        if (!signal.aborted) this.#setOffline(true);
      }
    }
  }

  #show({ key, tag, order, changed, has_earlier, status }) {
    const [history, list] = [this.#part(".chat-history"), this.#part(".chat-items")];
    const fromEnd = history.scrollHeight - history.scrollTop;
    const [wasAtEnd, first] = [fromEnd - history.clientHeight < 40, list.firstChild];
    const isFirst = this.#key !== key;
    [this.#key, this.#tag, this.#status] = [key, tag, status];
    if (isFirst) this.#restoreOutbox();
    for (const item of changed) this.#showItem(item, !isFirst && item.key === (order ?? [item.key]).at(-1));
    if (order) this.#arrange(list, order);
    this.#part(".chat-earlier").hidden = !has_earlier || this.#count >= MOST;
    this.#showOutbox();
    this.#showStatus();
    if (wasAtEnd) history.scrollTop = history.scrollHeight;
    else if (first?.isConnected && first !== list.firstChild) history.scrollTop = history.scrollHeight - fromEnd;
    this.dispatchEvent(new CustomEvent("chat:change", { bubbles: true, detail: status }));
  }

  // It moves as few as it can, so that focus and selection stay.
  #arrange(list, order) {
    const wanted = new Set(order);
    for (const [key, { element }] of this.#items) {
      if (!wanted.has(key)) this.#items.delete(key) && element.remove();
    }
    let next = list.firstChild;
    for (const { element } of order.map((key) => this.#items.get(key))) {
      if (element === next) next = next.nextSibling;
      else list.insertBefore(element, next);
    }
  }

  #newItem(isUser) {
    const speaker = ["span", { class: "chat-speaker" }, this.#word(isUser ? "you" : "assistant")];
    const parts = ["before", "text", "after"].map((name) => ["div", { class: `chat-${name}`, dir: "auto" }]);
    return build(["li", { class: isUser ? "chat-user" : "chat-bot" }, speaker, ...parts]);
  }

  #showItem({ key, kept, blocks, ...details }, isNews) {
    if (!this.#items.has(key)) this.#items.set(key, { element: this.#newItem(key.startsWith("user:")) });
    const item = this.#items.get(key);
    const [, before, text, after] = item.element.children;
    blocks.map(build).forEach((block, number) => {
      const old = text.children[kept + number];
      if (!old?.isEqualNode(block)) old ? old.replaceWith(block) : text.append(block);
    });
    while (text.children.length > kept + blocks.length) text.lastChild.remove();
    if (item.details === JSON.stringify(details)) return;
    item.details = JSON.stringify(details);
    item.element.setAttribute("aria-busy", details.is_whole === false);
    before.replaceChildren(...this.#before(details));
    after.replaceChildren(...this.#after(details));
    if (isNews && details.is_whole) setText(this.#part(".chat-announcer"), text.textContent);
  }

  #before({ tools = [], files = [], was_interrupted }) {
    const chip = (text, state) => ["span", { class: `chat-chip chat-${state}` }, text];
    return [
      ...(was_interrupted ? [["p", { class: "chat-note" }, this.#word("interrupted")]] : []),
      ...tools.map(({ name, state }) => chip(this.#word(`tool ${state}`, name), state)),
      ...files.map((name) => chip(name, "file")),
    ].map(build);
  }

  #after({ buttons = [], outcome, chosen, is_stopped }) {
    const named = (label) => (["approve", "deny"].includes(label) ? this.#word(label) : label);
    const note = is_stopped ? this.#word("stopped") : outcome && this.#word(outcome, named(chosen));
    const pressable = buttons.map(({ label, token }, number) => {
      const button = build(["button", { type: "button", class: number ? "" : "chat-primary" }, named(label)]);
      button.onclick = () => this.#queue("click", { id: newId(), token });
      return button;
    });
    return note ? [build(["p", { class: "chat-note" }, note])] : pressable;
  }

  #showStatus() {
    const { state, attempt, stop = [], again } = this.#status;
    const name = state === "running" && attempt > 1 ? "rerunning" : state === "stopped" ? "" : state;
    const isSending = this.#outbox.length > 0;
    const text = this.#isOffline ? this.#word("offline") : this.#word(isSending ? "sending" : name, attempt);
    setText(this.#part(".chat-status"), text);
    this.dataset.state = this.#isOffline ? "offline" : isSending ? "sending" : (state ?? "");
    this.#part(".chat-stop").hidden = !stop.length;
    this.#part(".chat-again").hidden = !again || isSending || state === "ended" || UNDER_WAY.includes(state);
  }

  #setOffline(isOffline) {
    this.#isOffline = isOffline;
    this.#showStatus();
  }

  async #complain(response) {
    const { error } = await response.json().catch(() => ({}));
    setText(this.#part(".chat-problem"), error ?? this.#word("refused"));
  }

  // Writing

  #queue(route, body) {
    setText(this.#part(".chat-problem"), "");
    if (route !== "send" || body.again) this.#part("textarea").focus({ preventScroll: true });
    this.#outbox.push({ route, body });
    this.#outboxChanged();
    this.#postAll();
  }

  async #postAll() {
    if (this.#isPosting) return;
    this.#isPosting = true;
    while (this.#outbox.length) {
      const request = this.#outbox[0];
      const response = await this.#post(request).catch(() => null);
      this.#setOffline(!response || response.status >= 500);
      if (this.#isOffline) {
        await pause(RECONNECT_AFTER);
        continue;
      }
      await this.#settle(request, response);
      this.#outbox = this.#outbox.filter((each) => each !== request);
      this.#outboxChanged();
      this.#connect();
    }
    this.#isPosting = false;
  }

  #post({ route, body }) {
    const { url, csrf_header, csrf_token } = this.#options;
    const headers = { "Content-Type": "application/json", [csrf_header]: csrf_token };
    return fetch(url + route, { method: "POST", headers, body: JSON.stringify(body) });
  }

  async #settle(request, response) {
    const { route, body } = request;
    const isMessage = route === "send" && !body.again;
    const answer = await response.clone().json().catch(() => ({}));
    if (!response.ok) await this.#complain(response);
    if (!response.ok && isMessage) this.#part("textarea").value ||= body.text;
    if (response.ok && isMessage) this.#accepted.push(request);
    const detail = { route, text: body.text, status: response.status, ...answer };
    this.dispatchEvent(new CustomEvent("chat:sent", { bubbles: true, detail }));
  }

  // The outbox outlasts a reload of this tab. It is kept under the conversation, so for one user.
  #restoreOutbox() {
    this.#accepted = [];
    try {
      const kept = JSON.parse(sessionStorage.getItem(`chat-state:${this.#key}`)) ?? [];
      this.#outbox.unshift(...kept);
    } catch {} // A browser may refuse the storage. The outbox then lasts as long as the page.
    this.#postAll();
  }

  #outboxChanged() {
    try {
      const name = `chat-state:${this.#key}`;
      sessionStorage.removeItem(name);
      if (this.#key && this.#outbox.length) sessionStorage.setItem(name, JSON.stringify(this.#outbox));
    } catch {}
    this.#showOutbox();
    this.#showStatus();
  }

  #showOutbox() {
    const isUnseen = ({ route, body }) => route === "send" && !this.#items.has(`user:${body.id}`);
    this.#accepted = this.#accepted.filter(isUnseen);
    const items = [...new Set([...this.#accepted, ...this.#outbox.filter(isUnseen)])].map(({ body }) => {
      const item = this.#newItem(true);
      item.children[2].append(build(["p", { class: "plain" }, body.text]));
      return item;
    });
    this.#part(".chat-outbox").replaceChildren(...items);
  }
}

if (!customElements.get("chat-state")) customElements.define("chat-state", Chat);
