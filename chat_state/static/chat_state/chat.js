// The widget of {% chat %}. It shows what the server sends, and keeps no history of its own.

// The page has a script tag for each module, since a static files storage may put hashes in their names.
const load = (name) => import(document.querySelector(`script[data-chat-module="${name}"]`).src);
const [{ Session }, { Saved }, { Outbox }, { Box, History, setText }] = await Promise.all(
  ["session", "storage", "outbox", "view"].map(load),
);

const PAGE = 100;
const MOST = 5000;
const LONGEST_PAUSE = 60_000;
const UNDER_WAY = ["waiting", "running", "retrying"];
const PAGE_EVENTS = [[document, "visibilitychange"], [window, "pagehide"], [window, "pageshow"], [window, "focus"]];

const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function* eventsOf(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) if (frame.startsWith("data: ")) yield JSON.parse(frame.slice(6));
  }
}

class Chat extends HTMLElement {
  #options;
  #session;
  #history;
  #box;
  #connection;
  // The rest is one user's. #begin sets all of it.
  #saved;
  #outbox;
  #accepted; // Messages that the server has confirmed, and not sent back yet.
  #count;
  #status;
  #tag;
  #failures; // The last answers to reading and to posting, if they are to be tried again.

  #part = (selector) => this.querySelector(selector);
  #word = (name, value) => (this.#options.words[name] ?? "").replace("{}", () => value);

  connectedCallback() {
    if (!this.#options) this.#setUp();
    for (const [target, name] of PAGE_EVENTS) target.addEventListener(name, this);
    this.#connect();
  }

  disconnectedCallback() {
    for (const [target, name] of PAGE_EVENTS) target.removeEventListener(name, this);
    this.#leave();
  }

  handleEvent({ type, persisted }) {
    if (type === "pagehide" || document.hidden) this.#leave();
    else if (type !== "pageshow" || persisted) this.#connect();
  }

  /** Send a message as the user. The same id is the same message. `files` are `File`s. */
  send(text, { id = newId(), files = [] } = {}) {
    this.#send({ text, files: [...files].map((content) => ({ name: content.name, content })) }, id);
  }

  #setUp() {
    this.#options = JSON.parse(this.dataset.options);
    this.#session = new Session(this.#options, (hasLeft) => this.#onUser(hasLeft));
    this.#history = new History(this.#part, this.#word, {
      click: (token) => this.#press("click", { id: newId(), token }),
      // A refused message has a new id, since the server may remember the old one as dropped.
      retry: (request) => {
        this.#outbox.take(request);
        this.#press("send", { ...request.body, id: newId() }, request.files);
      },
      edit: (request) => {
        this.#edit(request);
        this.#box.focus();
      },
      discard: (request) => {
        this.#outbox.discard(request);
        this.#setProblem("");
        this.#box.focus();
      },
    });
    this.#box = new Box(this.#part, this.#word, {
      send: (draft) => this.#send(draft, newId()),
      change: (draft) => this.#saveDraft(draft),
      removeFile: (file) => this.#saved.removeFiles([file]),
    });
    this.#part(".chat-stop").onclick = () => this.#status.stop.forEach((turn) => this.#press("stop", { turn }));
    this.#part(".chat-again").onclick = () => this.#press("send", { ...this.#status.again, again: true });
    this.#part(".chat-earlier").onclick = () => {
      this.#count = Math.min(this.#count * 2, MOST);
      this.#connect();
    };
    this.#begin();
  }

  #fire(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { bubbles: true, detail }));
  }

  // The user

  #begin() {
    this.#saved = new Saved(this.#options, this.#session.user);
    this.#outbox = new Outbox({
      ...this.#options,
      session: this.#session,
      saved: this.#saved,
      word: this.#word,
      onChange: () => this.#showProgress(),
      onAnswer: (request, answer) => this.#onAnswer(request, answer),
    });
    [this.#accepted, this.#count, this.#status, this.#tag, this.#failures] = [[], PAGE, {}, undefined, {}];
    this.#part(".chat-earlier").hidden = true;
  }

  // What is saved is shown only here, once the server has said whose browser this is now.
  #onUser(hasLeft) {
    if (this.#saved.user !== this.#session.user) this.#begin();
    const { draft = {}, ...requests } = this.#saved.read();
    if (hasLeft) {
      this.#history.clear();
      this.#box.clear();
    }
    this.#saved.removeOthers();
    this.#setProblem("");
    this.#box.add(draft);
    this.#outbox.restore(Object.values(requests));
    if (hasLeft) {
      this.#fire("chat:forget");
      this.#connect();
    }
  }

  // A hidden tab gives its connection up, since a browser allows a site only a few. Another user may
  // be signed in when it is seen again, so it shows nothing until the server has answered.
  #leave() {
    this.#connection?.abort();
    this.toggleAttribute("data-concealed", this.#session.isConfirmed || !this.#box.isEmpty || Boolean(this.#outbox.next));
  }

  // Reading

  async #connect() {
    this.#connection?.abort();
    const { signal } = (this.#connection = new AbortController());
    for (let refusals = 0; !signal.aborted && !document.hidden && this.isConnected; ) {
      const query = new URLSearchParams({ count: this.#count, seen: this.#tag ?? "" });
      const answer = await this.#session.get(`${this.#options.url}events?${query}`, signal);
      if (signal.aborted) return;
      if (answer.user !== undefined) this.removeAttribute("data-concealed");
      this.#noteFailure("reading", !answer.ok && answer);
      try {
        if (answer.ok) for await (const view of eventsOf(answer.body)) if (!signal.aborted) this.#show(view);
      } catch {
        if (!signal.aborted) this.#noteFailure("reading", { status: 0, isTemporary: true });
      }
      refusals = answer.ok || answer.isTemporary ? 0 : refusals + 1;
      await pause(Math.min(answer.retryAfter * 1.5 ** refusals, LONGEST_PAUSE));
    }
  }

  #show(view) {
    this.#history.keepingPlace(() => {
      this.#history.show(view, this.#tag !== undefined);
      [this.#tag, this.#status] = [view.tag, view.status];
      this.#part(".chat-earlier").hidden = !view.has_earlier || this.#count >= MOST;
      this.#showProgress();
    });
    this.#fire("chat:change", view.status);
  }

  #noteFailure(job, answer) {
    this.#failures[job] = answer;
    this.#showProgress();
  }

  #showProgress() {
    const isUnseen = ({ route, body, refusal }) => route === "send" && (refusal || !this.#history.hasMessage(body.id));
    this.#accepted = this.#accepted.filter(isUnseen);
    this.#history.showUnsent([...this.#accepted, ...this.#outbox.requests.filter(isUnseen)]);

    const { state = "", attempt, awaits_service, stop = [], again } = this.#status;
    const [isSending, failure] = [Boolean(this.#outbox.next), this.#failures.posting || this.#failures.reading];
    const name = { running: attempt > 1 ? "rerunning" : state, retrying: awaits_service ? "outage" : state, stopped: "" }[state] ?? state;
    setText(this.#part(".chat-status"), failure ? this.#reasonOf(failure) : this.#word(isSending ? "sending" : name, attempt));
    this.dataset.state = failure ? (failure.isTemporary ? "offline" : "refused") : isSending ? "sending" : state;
    this.#part(".chat-stop").hidden = !stop.length;
    this.#part(".chat-again").hidden = !again || isSending || state === "ended" || UNDER_WAY.includes(state);
  }

  #reasonOf({ status, isTemporary, details }) {
    if (!isTemporary) return details.error ?? this.#word("refused");
    return this.#word(status === 429 ? "limited" : status >= 500 ? "server error" : "offline");
  }

  #setProblem(text) {
    setText(this.#part(".chat-problem"), text);
  }

  // Writing

  // A message enters the outbox only when it is known whose it is. Otherwise it goes back to the box.
  async #send({ text, files }, id) {
    const { signal } = this.#session;
    if (!this.#session.user) {
      const answer = await this.#session.refresh();
      if (signal.aborted) return;
      if (!answer.ok) {
        this.#box.add({ text, files });
        return this.#setProblem(this.#word("not sent", answer.details.error ?? ""));
      }
    }
    this.#queue("send", { id, text }, files);
    this.#history.scrollToEnd();
  }

  // The button that was pressed is about to go, so the focus moves to the box.
  #press(route, body, files) {
    this.#box.focus();
    this.#queue(route, body, files);
  }

  #queue(route, body, files) {
    this.#setProblem("");
    this.#outbox.add(route, body, files);
  }

  #onAnswer(request, answer) {
    const { route, body, refusal } = request;
    if (answer.ok && route === "send" && !body.again) this.#accepted.push(request);
    this.#history.keepingPlace(() => this.#noteFailure("posting", answer.isTemporary && answer));
    if (answer.isTemporary) return;
    if (!answer.ok) this.#setProblem(this.#reasonOf(answer));
    if (refusal && this.#box.isEmpty) this.#edit(request);
    else if (refusal) this.#history.scrollToEnd();
    this.#fire("chat:sent", { route, text: body.text, status: answer.status, ...answer.details });
    this.#connect();
  }

  #edit(request) {
    this.#outbox.take(request);
    this.#box.add({ text: request.body.text, files: request.files });
  }

  // Not before the user is confirmed, or it would replace the saved draft that is then restored.
  #saveDraft(draft) {
    if (!this.#session.isConfirmed || !this.#session.user) return;
    if (this.#box.isEmpty) this.#saved.remove("draft");
    else this.#saved.write("draft", draft);
  }
}

if (!customElements.get("chat-state")) customElements.define("chat-state", Chat);
