// Keeps the inbox's pages up to date, and sends a chat's form without loading the page anew.

const page = document.querySelector(".chat-state-inbox");
const history = document.getElementById("inbox-history");
const form = document.getElementById("inbox-form");
const box = form?.querySelector("textarea");
const title = document.title;
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));
const NEAR_THE_END = 60;
const LONGEST_UPDATE = 10_000;
const LONGEST_POST = 60_000;

const isAtEnd = () => history && history.scrollHeight - history.scrollTop - history.clientHeight < NEAR_THE_END;
const scrollToEnd = () => history?.scrollTo(0, history.scrollHeight);
const showCount = ({ count }) => (document.title = Number(count) ? `(${count}) ${title}` : title);

/** Replaces only the parts that have changed, and keeps what the reader has opened. */
function show(fresh) {
  const wasAtEnd = isAtEnd();
  for (const [part, html] of shown) {
    const next = fresh.getElementById(part.id);
    if (next.innerHTML === html) continue;
    shown.set(part, next.innerHTML);
    const opened = new Set([...part.querySelectorAll("details[open]")].map((each) => each.textContent));
    part.replaceChildren(...next.childNodes);
    part.querySelectorAll("details").forEach((each) => (each.open = opened.has(each.textContent)));
  }
  if (box) box.placeholder = fresh.querySelector("#inbox-form textarea").placeholder;
  // Signing in again changes the token.
  if (form) form.elements.csrfmiddlewaretoken.value = fresh.getElementById(form.id).elements.csrfmiddlewaretoken.value;
  const { dataset } = fresh.querySelector(".chat-state-inbox");
  page.dataset.tag = dataset.tag;
  showCount(dataset);
  if (wasAtEnd) scrollToEnd();
}

const read = async (answer) => new DOMParser().parseFromString(await answer.text(), "text/html");

let lastRequest = Promise.resolve();
/** Makes one request at a time, so that replies keep their order, and no page replaces a newer one. */
function inOrder(request) {
  const offline = document.getElementById("inbox-offline");
  lastRequest = lastRequest.then(request).then(() => (offline.hidden = true), () => (offline.hidden = false));
  return lastRequest;
}

let isErased = false;
async function update() {
  const address = new URL(page.dataset.address, location);
  address.searchParams.set("seen", page.dataset.tag ?? "");
  const answer = await fetch(address, { redirect: "error", signal: AbortSignal.timeout(LONGEST_UPDATE) });
  isErased = answer.status === 404;
  if (isErased) location.replace(address);
  else if (answer.status !== 204) show(await read(answer));
}

const keepUpdating = () => setTimeout(() => inOrder(update).then(keepUpdating), page.dataset.every);

// A reply is a text and an id. Under the same id, a second try posts nothing twice.
let replyCount = 0;
/** The replies that have left the box, and have had no answer yet. */
const underWay = [];
/** The replies that have gone back into the box, since they may not have been sent. */
let returned = [];

/** The box's text in pieces: each returned reply that it still has, and the lines around those. */
function readBox() {
  const pieces = [];
  const lines = box.value.split("\n");
  for (const reply of returned) {
    const { length } = reply.text.split("\n");
    const at = lines.findIndex((_, from) => lines.slice(from, from + length).join("\n").trim() === reply.text);
    if (at >= 0) pieces.push({ text: lines.splice(0, at + length).slice(0, at).join("\n") }, reply);
  }
  return [...pieces, { text: lines.join("\n") }].filter((piece) => piece.text.trim());
}

function fillBox(pieces) {
  returned = pieces.filter((piece) => piece.id);
  box.value = pieces.map((piece) => piece.text).join("\n");
}

/** The box's pieces, with these replies after those that have returned already. */
function boxWith(...replies) {
  const pieces = readBox();
  return pieces.toSpliced(pieces.findLastIndex((piece) => piece.id) + 1, 0, ...replies);
}

/** Posts the form, and says whether what it asked for has been done. */
async function post(address, body) {
  const answer = await fetch(address, { method: "POST", body, signal: AbortSignal.timeout(LONGEST_POST) });
  const fresh = await read(answer);
  if (fresh.getElementById("inbox-list")) return location.assign(answer.url);
  show(fresh); // It throws for any other page, such as the one for signing in.
  document.getElementById("inbox-messages").replaceChildren(...fresh.getElementById("inbox-messages").childNodes);
  return answer.redirected;
}

/** Posts a reply. One that may not have been sent goes back into the box. */
async function send(reply) {
  const body = new FormData(form);
  body.set("form_id", reply.id);
  body.set("text", reply.text);
  let isSent = false;
  try {
    isSent = await post(form.action, body);
  } finally {
    underWay.shift();
    if (!isSent) fillBox(boxWith(reply));
  }
}

function sendAll() {
  const newId = () => `${form.elements.form_id.value} ${++replyCount}`;
  const replies = readBox().map(({ text, id }) => ({ text: text.trim(), id: id ?? newId() }));
  fillBox([]);
  box.focus();
  underWay.push(...replies);
  for (const reply of replies) inOrder(() => send(reply));
}

form?.addEventListener("submit", (event) => {
  event.preventDefault();
  const button = event.submitter;
  if (button.id === "inbox-send") return sendAll();
  // Another request may have moved under the pointer since it was read.
  const question = button.closest(".approval")?.querySelector(".question");
  if (question && !confirm(`${button.textContent}: ${question.textContent}`)) return;
  const body = new FormData(form, button);
  inOrder(() => post(button.formAction, body));
});

if (box) {
  const key = `chat_state draft ${form.dataset.user} ${page.dataset.address}`;
  fillBox(JSON.parse(sessionStorage.getItem(key)) ?? readBox());
  addEventListener("pagehide", () => sessionStorage.setItem(key, JSON.stringify(isErased ? [] : boxWith(...underWay))));
  box.addEventListener("input", () => (returned = returned.filter((reply) => box.value.includes(reply.text))));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    document.getElementById("inbox-send").click();
  });
  box.focus();
}
showCount(page.dataset);
scrollToEnd();
keepUpdating();
