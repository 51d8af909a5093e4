// Keeps the inbox's pages up to date, and sends a chat's form without loading the page anew.

const page = document.querySelector(".chat-state-inbox");
const history = document.getElementById("inbox-history");
const form = document.getElementById("inbox-form");
const box = form?.querySelector("textarea");
const title = document.title;
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));
const NEAR_THE_END = 60;
const LONGEST_UPDATE = 10_000;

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

/** The id of each reply that is not known to be sent. Under it, a second try posts nothing twice. */
const unsent = new Map();
let replyCount = 0;

/** Posts the form. A reply that may not have been sent goes back into the box. */
async function post(address, body, reply) {
  if (reply && !unsent.has(reply)) unsent.set(reply, `${body.get("form_id")} ${++replyCount}`);
  if (reply) body.set("form_id", unsent.get(reply));
  try {
    const answer = await fetch(address, { method: "POST", body });
    const fresh = await read(answer);
    if (fresh.getElementById("inbox-list")) return location.assign(answer.url);
    show(fresh); // It throws for any other page, such as the one for signing in.
    document.getElementById("inbox-messages").replaceChildren(...fresh.getElementById("inbox-messages").childNodes);
    if (answer.redirected) unsent.delete(reply);
  } finally {
    if (unsent.has(reply)) box.value = box.value ? `${reply}\n${box.value}` : reply;
  }
}

form?.addEventListener("submit", (event) => {
  event.preventDefault();
  const button = event.submitter;
  // Another request may have moved under the pointer since it was read.
  const question = button.closest(".approval")?.querySelector(".question");
  if (question && !confirm(`${button.textContent}: ${question.textContent}`)) return;
  const body = new FormData(form, button);
  const reply = button.id === "inbox-send" && box.value;
  if (reply === "") return;
  if (reply) box.value = "";
  inOrder(() => post(button.getAttribute("formaction") ?? form.action, body, reply));
  if (reply) box.focus();
});

if (box) {
  const key = `chat_state draft ${page.dataset.address}`;
  box.value ||= sessionStorage.getItem(key) ?? "";
  addEventListener("pagehide", () => (box.value ? sessionStorage.setItem(key, box.value) : sessionStorage.removeItem(key)));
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
