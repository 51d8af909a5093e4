// Makes the widget's requests, and learns from their answers who is signed in.
const USER_HEADER = "X-Chat-User";
const RETRY_AFTER = 1500;
const SESSION_ENDED = ["other_user", "signed_out"];
const NOBODY = "nobody"; // The server makes no new visitor for a request that names a user.
const TIME_FOR_A_SIGN_IN = 1000; // For its answer to reach the browser.
const NEW_TOKEN_TRIES = 2; // Several widgets may each be given a first CSRF cookie, and only one cookie stays.

// The widgets of a page begin in turn, or each would make a visitor, and only one cookie stays.
let lastBeginning = Promise.resolve();

export class Session {
  /** The server's digest of the user, or "" if there is none or it is not known yet. */
  user;
  /** False while only the page names the user. The page may have come from a cache. */
  isConfirmed = false;
  /** True while `begin`'s own request is under way. */
  isBeginning = false;
  #prefix;
  #csrf;
  #onUser;
  #refreshing;
  #refusal; // The code with which the server last refused to say who is signed in.
  #ofUser = new AbortController();

  /** `onUser(hasLeft, isFirst)` is called when the server first says who is signed in, and at each change. */
  constructor({ prefix, user, csrf_header, csrf_token }, onUser) {
    [this.#prefix, this.user, this.#onUser] = [prefix, user, onUser];
    this.#csrf = { [csrf_header]: csrf_token };
  }

  /** It is aborted when this user is no longer the one who is signed in. */
  get signal() {
    return this.#ofUser.signal;
  }

  /** True if there is no user, and `begin` would make a new visitor. */
  get mayBegin() {
    return !this.user && this.#refusal === "other_user";
  }

  /** Asks who is signed in, and for a CSRF token. */
  refresh() {
    return this.#askAs(this.user || (this.isConfirmed ? NOBODY : ""));
  }

  /**
   * Asks the server for a new visitor, unless there is a user. Call it only when someone writes in this tab:
   * at any other time, the new cookie could replace that of a sign-in in another tab.
   */
  begin() {
    return (lastBeginning = lastBeginning.then(async () => {
      await this.#refreshing;
      if (this.user) return { ok: true };
      this.isBeginning = true;
      return this.#askAs("").finally(() => (this.isBeginning = false));
    }));
  }

  #askAs(name) {
    return (this.#refreshing ??= this.#ask(name).finally(() => (this.#refreshing = null)));
  }

  async #ask(name) {
    // After a new SECRET_KEY, the server keeps the user's name only if it is told that name.
    const headers = name ? { [USER_HEADER]: name } : {};
    const answer = await this.#request(`${this.#prefix}session`, { signal: this.signal, headers, asUser: "" });
    if (answer.ok) this.#csrf = { [answer.details.csrf_header]: answer.details.csrf_token };
    this.#refusal = answer.details.code;
    return answer;
  }

  async get(url, signal) {
    if (this.isConfirmed && !this.user) {
      const answer = await this.refresh();
      if (!this.user) return answer;
    }
    return this.#request(url, { signal: signal ? AbortSignal.any([signal, this.signal]) : this.signal });
  }

  /** Posts JSON text or a form. `signal` is that of the user whose request it is, and `send` stands in for `fetch`. */
  async post(url, body, signal, send) {
    for (let tries = 0; ; tries++) {
      const headers = { ...(body instanceof FormData ? {} : { "Content-Type": "application/json" }), ...this.#csrf };
      const answer = await this.#request(url, { method: "POST", headers, body, signal }, send);
      const isTokenRefused = answer.status === 403 && !answer.details.error;
      if (!isTokenRefused || tries === NEW_TOKEN_TRIES || signal.aborted) return answer;
      const refreshed = await this.refresh();
      if (!refreshed.ok) return refreshed;
    }
  }

  // It never throws. With no connection, the answer has the status 0.
  async #request(url, { headers = {}, asUser = this.user, ...options }, send = fetch) {
    const unanswered = { status: 0, details: {}, isTemporary: true, retryAfter: RETRY_AFTER };
    try {
      if (asUser) headers[USER_HEADER] = asUser;
      const response = await send(url, { headers, cache: "no-store", ...options });
      const { ok, status, redirected } = response;
      const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
      const details = isJson ? await response.json() : {};
      options.signal.throwIfAborted();
      // A sign-in in another tab may have ended this session, and its new cookie may be the same user's.
      const hasEnded = SESSION_ENDED.includes(details.code) && !response.headers.has(USER_HEADER);
      if (asUser && hasEnded) {
        await new Promise((resolve) => setTimeout(resolve, TIME_FOR_A_SIGN_IN));
        await this.refresh();
        return unanswered;
      }
      // A site's own middleware may answer in place of the routes, with a 401 or its sign-in page.
      const isSignedOut = hasEnded || status === 401 || (ok && redirected);
      const user = response.headers.get(USER_HEADER) ?? (isSignedOut ? "" : undefined);
      if (user !== undefined) this.#setUser(user);
      if (ok && !user) return isSignedOut ? { ...unanswered, status: 401, isTemporary: false, user } : unanswered;
      const retryAfter = Math.max(response.headers.get("Retry-After") * 1000 || 0, RETRY_AFTER);
      const isTemporary = status >= 500 || status === 408 || status === 429;
      return { ok, status, details, user, isTemporary, retryAfter, body: response.body };
    } catch {
      return unanswered;
    }
  }

  #setUser(user) {
    if (this.isConfirmed && user === this.user) return;
    const [hasLeft, isFirst] = [Boolean(this.user) && user !== this.user, !this.isConfirmed];
    if (hasLeft) {
      this.#ofUser.abort();
      this.#ofUser = new AbortController();
    }
    [this.user, this.isConfirmed] = [user, true];
    this.#onUser(hasLeft, isFirst);
  }
}
