// Keeps the inbox's pages up to date, and sends a reply on Enter.

const page = document.querySelector(".chat-state-inbox");
const history = document.getElementById("inbox-history");
const box = document.querySelector("#inbox-form textarea");
const title = document.title;
const shown = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));
const NEAR_THE_END = 60;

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
  const { dataset } = fresh.querySelector(".chat-state-inbox");
  page.dataset.tag = dataset.tag;
  showCount(dataset);
  if (wasAtEnd) scrollToEnd();
}

async function update() {
  const address = new URL(page.dataset.address, location);
  if (history) address.searchParams.set("seen", page.dataset.tag);
  let isCurrent = false;
  try {
    const answer = await fetch(address, { redirect: "error" });
    if (answer.status === 200) show(new DOMParser().parseFromString(await answer.text(), "text/html"));
    if (answer.status === 404) location.replace(address); // It has been erased.
    isCurrent = answer.ok;
  } catch {
    // The next try may get through.
  }
  document.getElementById("inbox-offline").hidden = isCurrent;
  setTimeout(update, page.dataset.every);
}

if (box) {
  // What was typed outlasts a press of another button, which loads the page anew.
  const key = `chat_state draft ${page.dataset.address}`;
  box.value ||= sessionStorage.getItem(key) ?? "";
  sessionStorage.removeItem(key);
  box.form.addEventListener("submit", ({ submitter }) => {
    if (submitter?.formNoValidate && box.value) sessionStorage.setItem(key, box.value);
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    box.form.querySelector("[type=submit]")?.click();
  });
  box.focus();
}
showCount(page.dataset);
scrollToEnd();
setTimeout(update, page.dataset.every);
