// One user's requests that the server has not confirmed. Each is posted, in order and under one id, until it has.

const { fetchWithProgress } = await import(document.querySelector('script[data-chat-module="files"]').src);

let lastNumber = 0;
const nextNumber = () => (lastNumber = Math.max(Date.now(), lastNumber + 1));

const refusal = (status, error) => ({ status, details: { error } });

export class Outbox {
  /** Each is `{number, route, body, files}`. A message that was refused stays, with its `refusal`. */
  requests = [];
  #options;
  #signal;
  #isPosting = false;
  #wake;
  #upload;

  /** `onAnswer(request, answer)` is called after each try, and `onChange()` when `requests` or a file's `progress` changes. */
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

  /** Removes a request, and leaves its files to the caller. Their upload ends. */
  take(request) {
    if (this.#upload?.request === request) this.#upload.abort();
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
      if (!this.requests.includes(request)) continue;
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

  async #post(request) {
    const { session, urlOf, max_bytes, word } = this.#options;
    const { route, body, files } = request;
    // A server may hang up on a body that is too large, which would look like no connection.
    if (max_bytes && new Blob([body.text ?? ""]).size > max_bytes) return refusal(413, word("too large"));
    const failure = await this.#uploadAll(request);
    if (failure) return failure;
    if (!this.requests.includes(request)) return {};
    const sent = files.length ? { ...body, files: files.map(({ name, url }) => ({ name, url })) } : body;
    const answer = await session.post(urlOf(route), JSON.stringify(sent), this.#signal);
    // An upload that no message has is deleted after a while. The next try makes it again.
    if (answer.status === 410) for (const file of files) if (file.key || file.content) delete file.url;
    return answer;
  }

  // It gives the answer to the first upload that fails.
  async #uploadAll(request) {
    const { session, saved, urlOf, max_file, word, onChange } = this.#options;
    const upload = (this.#upload = Object.assign(new AbortController(), { request }));
    for (const file of request.files.filter(({ url }) => !url)) {
      const [content, form] = [await saved.contentOf(file), new FormData()];
      if (!(await content?.slice(0, 1).arrayBuffer().catch(() => {}))) return refusal(400, word("unreadable", file.name));
      if (content.size > max_file) return refusal(413, word("file too large", file.name));
      form.append("file", content, file.name || "file");
      const onProgress = (progress) => Object.assign(file, { progress }) && onChange();
      const signal = AbortSignal.any([this.#signal, upload.signal]);
      const answer = await session.post(urlOf("files"), form, signal, (...given) => fetchWithProgress(...given, onProgress));
      if (!answer.ok || signal.aborted) return answer.status === 413 ? refusal(413, answer.details.error ?? word("file refused", file.name)) : answer;
      file.url = answer.details.url;
      this.#save(request);
    }
  }
}
