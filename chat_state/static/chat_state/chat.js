// The widget of {% chat %}. It shows what the server sends, and keeps no history of its own.

// The page has a script tag for each module, since a static files storage may put hashes in their names.
const load = (name) => import(document.querySelector(`script[data-chat-module="${name}"]`).src);
const [{ Session }, { Saved }, { Outbox }, { setText }, { History }, { Box }, { List }, { fromPicked }] = await Promise.all(
  ["session", "storage", "outbox", "elements", "history", "box", "list", "files"].map(load),
);

const PAGE = 100;
const MOST = 5000;
const LONGEST_PAUSE = 60_000;
const UNDER_WAY = ["waiting", "running", "retrying"];
const PAGE_EVENTS = [[document, "visibilitychange"], [window, "pagehide"], [window, "pageshow"], [window, "focus"]];

// Over HTTP/1.1 a browser has six connections to a site. So only the widgets that were used last keep a stream open.
const MOST_STREAMS = 3;
let streaming = [];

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
  #list;
  #connection;
  #name;
  #unusedName; // Of the new chat in which nothing is sent yet. It may have a draft.
  #outboxes = new Map(); // By chat. One goes on posting after the user has opened another chat.
  // The rest is of one user's open chat. #begin sets all of it.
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
    this.#send({ text, files: fromPicked(files) }, id);
  }

  /** By a card's name: a function from its data to the node or the text that shows it. */
  get cards() {
    return this.#history?.renderers;
  }

  set cards(renderers) {
    if (!this.#options) this.#setUp();
    this.#history.renderers = renderers;
  }

  /** The id of the open chat. */
  get chat() {
    return this.#name;
  }

  /** Show another of the user's chats, or with no id a new one. */
  open(name = this.#newName()) {
    this.#name = String(name);
    this.#begin();
    this.#showSaved(true);
    this.#connect();
    this.#fire("chat:open", { chat: this.#name });
  }

  #setUp() {
    this.#options = JSON.parse(this.dataset.options);
    this.#session = new Session(this.#options, (...change) => this.#onUser(...change));
    this.#name = this.#firstChat();
    const actions = {
      click: (token) => this.#press("click", { id: newId(), token }),
      again: () => this.#press("send", { ...this.#status.again, again: true }),
      change: (id, text, files) => this.#press("send", { id, text, edit: true }, files),
      rate: (id, score, comment) => this.#queue("feedback", { id, score, comment }),
      // A refused message has a new id, since the server may remember the old one as dropped.
      retry: (request) => {
        this.#outbox.take(request);
        this.#press("send", request.body.edit ? request.body : { ...request.body, id: newId() }, request.files);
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
    };
    this.#history = new History(this.#part, this.#word, actions);
    this.#box = new Box(this.#part, this.#word, {
      send: (draft) => this.#send(draft, newId()),
      change: (draft) => this.#saveDraft(draft),
      removeFile: (file) => this.#saved.removeFiles([file]),
      setProblem: (text) => this.#setProblem(text),
    }, this.#options);
    this.#part(".chat-stop").onclick = () => this.#status.stop.forEach((turn) => this.#press("stop", { turn }));
    this.#part(".chat-again").onclick = actions.again;
    this.#part(".chat-earlier").onclick = () => {
      this.#count = Math.min(this.#count * 2, MOST);
      this.#connect();
    };
    if (this.#part(".chat-list")) this.#list = this.#newList();
    this.#begin();
    // What a page has set before this script ran hides the setter.
    const { cards } = this;
    if (Object.hasOwn(this, "cards") && delete this.cards) this.cards = cards;
  }

  #newList() {
    return new List(this.#part, this.#word, {
      session: this.#session,
      prefix: this.#options.prefix,
      open: (name) => {
        this.open(name);
        // On a touch screen, the keyboard would cover a chat that was opened to be read.
        if (name && !matchMedia("(hover: hover)").matches) this.#part(".chat-history").focus();
        else this.#box.focus();
      },
      onDelete: (name) => {
        this.#outboxes.get(name)?.requests.splice(0);
        if (name === this.#name) this.open();
        this.#savedOf(name).clear();
      },
      onFailure: (answer) => this.#setProblem(answer.details.error ?? this.#word("not saved")),
    });
  }

  #fire(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { bubbles: true, detail }));
  }

  // The user

  #savedOf(name) {
    return new Saved(this.#options.prefix, this.#session.user, name);
  }

  // With a list and no name, a reload opens the chat that was open. No chat has the empty name.
  #firstChat() {
    return this.#options.name ?? this.#savedOf("").read().open?.name ?? this.#newName();
  }

  #newName() {
    return (this.#unusedName ??= newId());
  }

  #begin() {
    const [name, { prefix }] = [this.#name, this.#options];
    this.#saved = this.#savedOf(name);
    const outbox = (this.#outbox = this.#outboxes.get(name) ?? new Outbox({
      ...this.#options,
      urlOf: (route) => `${prefix}${["feedback", "files"].includes(route) ? "chats" : "widget"}/${encodeURIComponent(name)}/${route}`,
      session: this.#session,
      saved: this.#saved,
      word: this.#word,
      onChange: () => this.#showProgress(),
      onAnswer: (request, answer) => (outbox === this.#outbox ? this.#onAnswer(request, answer) : this.#list?.refresh()),
    }));
    this.#outboxes.set(name, outbox);
    [this.#accepted, this.#count, this.#status, this.#tag, this.#failures] = [[], PAGE, {}, undefined, {}];
    this.#part(".chat-earlier").hidden = true;
    this.#list?.markOpen(name);
  }

  #onUser(hasLeft, isFirst) {
    const name = this.#name;
    const losesUnsent = hasLeft && (!this.#box.isEmpty || [...this.#outboxes.values()].some(({ requests }) => requests.length));
    if (this.#saved.user !== this.#session.user) {
      this.#outboxes.clear();
      if (hasLeft || isFirst) this.#name = this.#firstChat();
      this.#begin();
    }
    // A sign-in or sign-out outdates an alert. The server's first answer and a new visitor do not.
    if (!isFirst && !this.#session.isBeginning) this.#setProblem("");
    this.#showSaved(hasLeft);
    this.#saved.removeOthers();
    if (losesUnsent) this.#tellOfLoss();
    if (hasLeft) {
      this.#list?.clear();
      this.#fire("chat:forget");
    }
    if (hasLeft || name !== this.#name) this.#connect();
  }

  // The box loses the focus, or someone who is typing would send only the end of their message.
  #tellOfLoss() {
    this.#setProblem(this.#word("session ended"));
    if (this.#part(".chat-form").contains(this.getRootNode().activeElement)) this.#part(".chat-problem").focus({ preventScroll: true });
  }

  // What is saved is shown only once the server has said whose browser this is now.
  #showSaved(replacesAll) {
    const { draft = {}, ...requests } = this.#session.isConfirmed ? this.#saved.read() : {};
    if (replacesAll) {
      this.#history.clear();
      this.#box.clear();
      this.#setProblem("");
    }
    this.#box.add(draft);
    this.#outbox.restore(Object.values(requests));
    if (this.#list && this.#session.user) this.#savedOf("").write("open", { name: this.#name, files: [] });
  }

  // A hidden tab gives its connection up, since a browser allows a site only a few. Another user may
  // be signed in when it is seen again, so it shows nothing until the server has answered.
  #leave() {
    this.#connection?.abort();
    streaming = streaming.filter((each) => each !== this);
    this.toggleAttribute("data-concealed", this.#session.isConfirmed || !this.#box.isEmpty || Boolean(this.#outbox.next));
  }

  // Reading

  #takeStream() {
    if (streaming.includes(this)) return;
    streaming.push(this);
    if (streaming.length > MOST_STREAMS) streaming.shift().#connect();
  }

  async #connect() {
    if (streaming.length < MOST_STREAMS) this.#takeStream();
    this.#connection?.abort();
    const { signal } = (this.#connection = new AbortController());
    this.#list?.refresh();
    for (let refusals = 0; !signal.aborted && !document.hidden && this.isConnected; ) {
      const query = new URLSearchParams({ count: this.#count, seen: this.#tag ?? "", ...(streaming.includes(this) ? {} : { poll: 1 }) });
      const answer = await this.#session.get(`${this.#options.prefix}widget/${encodeURIComponent(this.#name)}/events?${query}`, signal);
      if (signal.aborted) return;
      if (answer.user !== undefined) this.removeAttribute("data-concealed");
      this.#noteFailure("reading", !answer.ok && !this.#session.mayBegin && answer);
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
    if (this.#tag !== undefined && (view.status.state !== this.#status.state || view.order?.length === 0)) this.#list?.refresh();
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
    this.toggleAttribute("data-can-repeat", Boolean(again) && state === "ended" && !isSending);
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
      const answer = await this.#session.begin();
      if (signal.aborted) return;
      if (!answer.ok) {
        this.#box.add({ text, files });
        return this.#setProblem(this.#word("not sent", answer.details.error ?? ""));
      }
    }
    if (this.#name === this.#unusedName) this.#unusedName = undefined;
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
    this.#outbox.add(route, route === "send" ? { fields: this.fields ?? undefined, ...body } : body, files);
  }

  #onAnswer(request, answer) {
    const { route, body, refusal } = request;
    if (answer.ok && route === "send" && !body.again && !body.edit) this.#accepted.push(request);
    this.#history.keepingPlace(() => this.#noteFailure("posting", answer.isTemporary && answer));
    if (answer.isTemporary) return;
    if (!answer.ok) this.#setProblem(this.#reasonOf(answer));
    for (const message of answer.details.unanswered?.toReversed() ?? []) {
      this.#accepted = this.#accepted.filter((each) => each.body.id !== message.id);
      this.#box.add({ text: message.text, files: message.files.filter(({ url }) => url) });
      this.#setProblem(this.#word("stopped early"));
    }
    if (refusal && this.#box.isEmpty) this.#edit(request);
    else if (refusal) this.#history.scrollToEnd();
    this.#fire("chat:sent", { route, text: body.text, status: answer.status, ...answer.details });
    this.#takeStream();
    this.#connect();
  }

  #edit(request) {
    this.#outbox.take(request);
    this.#box.add({ text: request.body.text, files: request.files });
  }

  // Not before the user is confirmed, or it would replace the saved draft that is then restored.
  #saveDraft(draft) {
    if (this.#session.mayBegin && !this.#box.isEmpty) this.#session.begin();
    if (!this.#session.isConfirmed || !this.#session.user) return;
    if (this.#box.isEmpty) this.#saved.remove("draft");
    else this.#saved.write("draft", draft);
  }
}

if (!customElements.get("chat-state")) customElements.define("chat-state", Chat);
