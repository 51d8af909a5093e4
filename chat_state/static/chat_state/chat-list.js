// The user's past chats, beside the open one.

const { ask, build, button, iconButton, setText } = await import(document.querySelector('script[data-chat-module="elements"]').src);

const SEARCH_PAUSE = 250;
const MAX_TITLE = 500;

export class List {
  #rows = new Map(); // By the chat's id.
  #pages = 1;
  #openId;
  #loading;
  #part;
  #word;
  #options;

  /** `options` has the `session`, the `prefix`, and `open(id)`, `onDelete(id)` and `onFailure(answer)`. */
  constructor(part, word, options) {
    [this.#part, this.#word, this.#options] = [part, word, options];
    const [search, toggle] = [part(".chat-search"), part(".chat-list-toggle")];
    search.oninput = () => {
      this.#pages = 1;
      this.refresh(SEARCH_PAUSE);
    };
    toggle.onclick = () => this.#setExpanded(toggle.ariaExpanded !== "true");
    part(".chat-list").onkeydown = ({ key, target }) => {
      if (key !== "Escape" || toggle.ariaExpanded !== "true" || target.closest(".chat-ask")) return;
      this.#setExpanded(false);
      toggle.focus();
    };
    part(".chat-new").onclick = () => this.#open();
    part(".chat-more").onclick = () => {
      this.#pages++;
      this.refresh();
    };
  }

  clear() {
    this.#loading?.abort();
    [this.#part(".chat-search").value, this.#pages] = ["", 1];
    this.#show([], null);
  }

  markOpen(id) {
    this.#openId = id;
    for (const [each, row] of this.#rows) row.firstChild.setAttribute("aria-current", each === id);
  }

  /** Reads the pages that are shown again. */
  async refresh(delay = 0) {
    this.#loading?.abort();
    const { signal } = (this.#loading = new AbortController());
    await new Promise((resolve) => setTimeout(resolve, delay));
    const { session, prefix } = this.#options;
    const [chats, query] = [[], { search: this.#part(".chat-search").value, before: "" }];
    for (let page = 0; page < this.#pages && query.before !== null; page++) {
      const answer = await session.get(`${prefix}chats?${new URLSearchParams(query)}`, signal);
      if (signal.aborted) return;
      if (!answer.ok) return answer.isTemporary && this.refresh(answer.retryAfter);
      chats.push(...answer.details.chats);
      query.before = answer.details.next;
    }
    this.#show(chats, query.before);
    if (!chats.length) setText(this.#part(".chat-list-status"), this.#word(query.search.trim() ? "no match" : "no chats"));
  }

  // Rows stay while they are listed, and so do the focus and a rename that is under way.
  #show(chats, next) {
    const [list, old] = [this.#part(".chat-chats"), this.#rows];
    this.#rows = new Map(chats.map(({ id }) => [id, old.get(id) ?? this.#newRow(id)]));
    for (const [id, row] of old) if (!this.#rows.has(id)) row.remove();
    for (const { id, title } of chats) {
      const [name, ...icons] = this.#rows.get(id).querySelectorAll(":scope > button");
      setText(name, title || this.#word("untitled"));
      for (const icon of icons) icon.setAttribute("aria-description", name.textContent);
    }
    [...this.#rows.values()].forEach((row, at) => row === list.children[at] || list.insertBefore(row, list.children[at]));
    this.markOpen(this.#openId);
    this.#part(".chat-more").hidden = !next;
    setText(this.#part(".chat-list-status"), "");
  }

  #newRow(id) {
    const title = button("", () => this.#open(id), { class: "chat-title", dir: "auto" });
    const rename = iconButton("edit", this.#word("rename"), () => this.#rename(id, row));
    const row = build(["li", {}, title, rename, iconButton("delete", this.#word("delete"), () => this.#delete(id, row))]);
    return row;
  }

  #open(id) {
    this.#setExpanded(false);
    this.#options.open(id);
  }

  #setExpanded(isExpanded) {
    this.#part(".chat-list-toggle").setAttribute("aria-expanded", isExpanded);
  }

  async #rename(id, row) {
    const words = { label: this.#word("title"), confirm: this.#word("save"), cancel: this.#word("cancel") };
    const title = await ask(row, { ...words, value: row.firstChild.textContent, maxlength: MAX_TITLE, isSelected: true });
    if (title !== null) await this.#post(id, "title", { title });
  }

  async #delete(id, row) {
    const words = { label: this.#word("sure"), confirm: this.#word("delete"), cancel: this.#word("cancel") };
    if ((await ask(row, words)) === null || !(await this.#post(id, "delete", {}))) return;
    this.#options.onDelete(id);
    this.#part(".chat-new").focus();
  }

  // A chat that another tab has deleted is no failure.
  async #post(id, route, body) {
    const { session, prefix, onFailure } = this.#options;
    const answer = await session.post(`${prefix}chats/${encodeURIComponent(id)}/${route}`, JSON.stringify(body), session.signal);
    const isDone = answer.ok || answer.status === 404;
    if (isDone) this.refresh();
    else onFailure(answer);
    return isDone;
  }
}
