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

async function update() {
  const address = new URL(page.dataset.address, location);
  if (history) address.searchParams.set("seen", page.dataset.tag);
  const answer = await fetch(address, { redirect: "error", signal: AbortSignal.timeout(LONGEST_UPDATE) });
  if (answer.status === 404) location.replace(address); // It has been erased.
  else if (answer.status !== 204) show(await read(answer));
}

const keepUpdating = () => setTimeout(() => inOrder(update).then(keepUpdating), page.dataset.every);

// A reply is a text and an id. Under the same id, a second try posts nothing twice.
let replyCount = 0;
/** The replies that have left the box, and have had no answer yet. */
const underWay = [];
/** The replies that have gone back into the box, since they may not have been sent. */
let returned = [];

/** The returned replies that the box still begins with, and the rest of its text. */
function readBox() {
  const replies = [];
  let rest = box.value;
  for (const reply of returned) {
    if (!`${rest}\n`.startsWith(`${reply.text}\n`)) continue;
    replies.push(reply);
    rest = rest.slice(reply.text.length + 1);
  }
  return { replies, rest };
}

function fillBox({ replies, rest }) {
  returned = replies;
  box.value = [...replies.map((reply) => reply.text), rest].filter(Boolean).join("\n");
}

/** What the box is to hold once these replies have gone back into it. */
function boxWith(...more) {
  const { replies, rest } = readBox();
  return { replies: [...replies, ...more], rest };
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
  const { replies, rest } = readBox();
  if (rest) replies.push({ text: rest, id: `${form.elements.form_id.value} ${++replyCount}` });
  fillBox({ replies: [], rest: "" });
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
  const key = `chat_state draft ${page.dataset.address}`;
  const saved = JSON.parse(sessionStorage.getItem(key));
  if (saved) fillBox(saved);
  addEventListener("pagehide", () => sessionStorage.setItem(key, JSON.stringify(boxWith(...underWay))));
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
