// Keeps a user's draft and unconfirmed requests through a reload of this tab.
//
// Records are in sessionStorage: a write there is done at once, and each tab has its own. The contents of
// their files are in IndexedDB, which has room for them. A browser may refuse either storage, and what it
// refuses then lasts as long as the page.
const FILE_LIFETIME = 7 * 24 * 3600 * 1000; // A tab that is closed leaves its files behind.

function withRecords(work) {
  try {
    return work(sessionStorage);
  } catch {}
}

// Gives the result of the request that `work` returns.
function withFiles(work) {
  return new Promise((resolve, reject) => {
    const opening = Object.assign(indexedDB.open("chat-state"), { onerror: reject });
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
  })
    .then((database) => new Promise((resolve, reject) => {
      const transaction = database.transaction("files", "readwrite");
      database.close(); // It waits for the transaction.
      const request = work(transaction.objectStore("files"));
      Object.assign(transaction, { oncomplete: () => resolve(request?.result), onabort: reject });
    }))
    .catch(() => {});
}

/** What is saved of one user in one chat. A record's `files` are `{name, content, key}`, or `{name, url}` once they are uploaded. */
export class Saved {
  user;
  #ofSite;
  #ofUser;
  #ofChat;

  constructor(prefix, user, chat) {
    this.user = user;
    this.#ofSite = `chat-state ${prefix} `;
    this.#ofUser = `${this.#ofSite}${user} `;
    this.#ofChat = `${this.#ofUser}${encodeURIComponent(chat)} `;
  }

  /** Each record by its name. Their files have no `content` yet. */
  read() {
    const entries = withRecords((records) => Object.entries(records)
      .filter(([key]) => key.startsWith(this.#ofChat))
      .map(([key, json]) => [key.slice(this.#ofChat.length), JSON.parse(json)]));
    return Object.fromEntries(entries ?? []);
  }

  write(name, record) {
    for (const file of record.files.filter(({ key, content }) => content && !key)) {
      file.key = `${this.#ofUser}${crypto.getRandomValues(new Uint32Array(2)).join("-")} ${Date.now()}`;
      withFiles((files) => files.put(file.content, file.key));
    }
    const json = JSON.stringify({ ...record, files: record.files.map(({ name, key, url }) => ({ name, key, url })) });
    this.remove(name); // If the new record does not fit, the old one must not come back.
    withRecords((records) => records.setItem(this.#ofChat + name, json));
  }

  /** Its files stay, since they pass between the draft and a message. */
  remove(name) {
    withRecords((records) => records.removeItem(this.#ofChat + name));
  }

  /** Removes all of this chat's records, with their files. */
  clear() {
    for (const [name, { files }] of Object.entries(this.read())) {
      this.remove(name);
      this.removeFiles(files);
    }
  }

  async contentOf({ content, key }) {
    return content ?? withFiles((files) => files.get(key));
  }

  removeFiles(unwanted) {
    for (const { key } of unwanted) if (key) withFiles((files) => files.delete(key));
  }

  /** Removes what other users have left in all chats under this prefix, and old files. */
  removeOthers() {
    const isOthers = (key) => key.startsWith(this.#ofSite) && !key.startsWith(this.#ofUser);
    const isOld = (key) => Date.now() - key.split(" ").at(-1) > FILE_LIFETIME;
    withRecords((records) => Object.keys(records).filter(isOthers).forEach((key) => records.removeItem(key)));
    withFiles((files) => {
      files.getAllKeys().onsuccess = ({ target: { result: keys } }) => {
        for (const key of keys) if (isOthers(key) || isOld(key)) files.delete(key);
      };
    });
  }
}
