// One user's requests that the server has not confirmed. Each is posted, in order and under one id, until it has.
let lastNumber = 0;
const nextNumber = () => (lastNumber = Math.max(Date.now(), lastNumber + 1));

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

export class Outbox {
  /** Each is `{number, route, body, files}`. A message that was refused stays, with its `refusal`. */
  requests = [];
  #options;
  #signal;
  #isPosting = false;
  #wake;

  /** `onAnswer(request, answer)` is called after each try, and `onChange()` when `requests` changes. */
  constructor(options) {
    this.#options = options;
    this.#signal = options.session.signal;
  }

  /** The request that is posted next. A Stop does not wait behind messages. */
  get next() {
    const unsent = this.requests.filter(({ refusal }) => !refusal);
    return unsent.find(({ route }) => route === "stop") ?? unsent[0];
  }

  add(route, body, files = []) {
    const request = { number: nextNumber(), route, body, files };
    this.requests.push(request);
    this.#save(request);
    if (request === this.next) this.#wake?.();
    this.#postAll();
  }

  /** Takes in the requests that an earlier page saved. */
  restore(saved) {
    const known = new Set(this.requests.map(({ number }) => number));
    this.requests.unshift(...saved.filter(({ number }) => !known.has(number)).sort((a, b) => a.number - b.number));
    this.#options.onChange();
    this.#postAll();
  }

  /** Removes a request, and leaves its files to the caller. */
  take(request) {
    this.requests = this.requests.filter((each) => each !== request);
    this.#options.saved.remove(request.number);
    this.#options.onChange();
  }

  discard(request) {
    this.take(request);
    this.#options.saved.removeFiles(request.files);
  }

  #save(request) {
    this.#options.saved.write(request.number, request);
    this.#options.onChange();
  }

  async #postAll() {
    if (this.#isPosting) return;
    this.#isPosting = true;
    const { session, word, onAnswer } = this.#options;
    while (this.next) {
      // Saved requests come first, and they are restored once the user is confirmed.
      const refreshed = session.isConfirmed ? null : await session.refresh();
      if (this.#signal.aborted) return;
      const request = this.next;
      const answer = session.isConfirmed ? await this.#post(request) : refreshed;
      if (this.#signal.aborted) return;
      if (!answer.isTemporary) {
        const isRefusedMessage = !answer.ok && request.route === "send" && !request.body.again;
        if (isRefusedMessage) this.#save(Object.assign(request, { refusal: answer.details.error ?? word("refused") }));
        else this.discard(request);
      }
      onAnswer(request, answer);
      if (answer.isTemporary && request === this.next) await this.#pause(answer.retryAfter);
    }
    this.#isPosting = false;
  }

  #pause(milliseconds) {
    return new Promise((resolve) => setTimeout((this.#wake = resolve), milliseconds));
  }

  async #post({ route, body, files }) {
    const { session, saved, urlOf, max_bytes, word } = this.#options;
    const refusal = (status, error) => ({ status, details: { error } });
    const encoded = [];
    let size = new Blob([body.text ?? ""]).size;
    // A server may hang up on a body that is too large, which would look like no connection.
    const isTooLarge = () => max_bytes && size > max_bytes;
    for (const file of files) {
      try {
        const content = await saved.contentOf(file);
        size += (content.size * 4) / 3;
        if (isTooLarge()) break;
        const media_type = content.type || "application/octet-stream";
        encoded.push({ name: file.name, media_type, url: await dataUrlOf(content) });
      } catch {
        return refusal(400, word("unreadable", file.name));
      }
    }
    if (isTooLarge()) return refusal(413, word("too large"));
    return session.post(urlOf(route), JSON.stringify(files.length ? { ...body, files: encoded } : body), this.#signal);
  }
}
