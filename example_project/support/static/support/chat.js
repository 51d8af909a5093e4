const $ = (selector) => document.querySelector(selector);
const HELP = {
  serial: "One turn at a time. A burst gets one answer, and later messages wait.",
  interrupt: "A new message stops the answer under way, and both get one answer.",
  parallel: "Every message runs at once, so turns overlap.",
  drop: "A message that arrives during a turn is dropped.",
};
const mode = () => $("#modes :checked").value;
const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const remembered = (name) => JSON.parse(localStorage.getItem(name));
const remember = (name, value) => localStorage.setItem(name, JSON.stringify(value));
const AWAY = "The server is away. What it had accepted will be answered once it is back.";
const UNSURE = "The server did not answer. Send it again: it keeps its id, so it is answered once.";
const items = new Map(); // By the id of each line that is shown.
let lastApproval = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text; // Or a selection in it would be lost.
}

function complain(text) {
  setText($("#problem"), text);
  $("#problem").hidden = !text;
}

// Whether the server took it, or null if that is not known.
async function post(path, fields) {
  const body = new URLSearchParams({ id: newId(), ...fields });
  body.set("csrfmiddlewaretoken", $("[name=csrfmiddlewaretoken]").value);
  complain("");
  $(".chat").scrollIntoView({ block: "nearest" });
  $("#lines").scrollTop = $("#lines").scrollHeight;
  try {
    const response = await fetch(`/api/${mode()}/${path}/`, { method: "POST", body });
    const { error } = await response.json();
    complain(error ?? "");
    refresh();
    return response.status < 500 ? response.ok : null;
  } catch {
    complain(path === "message" ? UNSURE : AWAY);
    return null;
  }
}

// A message that may have arrived keeps its id, through a reload too, as a platform's retry does.
async function say(text, id) {
  const unsure = remembered("unsure");
  id ??= unsure?.text === text && unsure.mode === mode() && !unsure.isSending ? unsure.id : newId();
  const sending = { id, text, mode: mode() };
  remember("unsure", { ...sending, isSending: true });
  const taken = await post("message", { id, text });
  if (remembered("unsure")?.id === id) remember("unsure", taken === null ? sending : null);
  if (!taken) $("#text").value ||= text;
}

function choices(buttons) {
  const row = element("div", "choices");
  for (const [choice, token] of Object.entries(buttons).sort()) {
    const button = element("button", choice === "approve" ? "primary" : "", choice);
    button.value = token;
    button.onclick = () => post("click", { token, choice });
    row.append(button);
  }
  return row;
}

function build({ kind, text, outcome, buttons }) {
  const item = element("li", kind);
  item.append(Object.assign(element("div", "bubble", text), { dir: "auto" }));
  if (outcome) item.append(element("span", `outcome ${outcome}`, outcome));
  if (buttons.approve) item.append(choices(buttons));
  return item;
}

function markDecided(token) {
  const button = [...document.querySelectorAll(".choices button")].find((b) => b.value === token);
  if (!button || button.parentNode.matches(".decided")) return;
  button.classList.add("chosen");
  button.parentNode.classList.add("decided");
  button.parentNode.append(element("small", "", button.matches(".primary") ? "Approved" : "Denied"));
}

// Only new lines are added, so that focus, selection and the scroll position stay.
function renderLines(lines) {
  const list = $("#lines");
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  let next = null;
  for (const line of [...lines].reverse()) {
    if (!items.has(line.id)) items.set(line.id, list.insertBefore(build(line), next));
    next = items.get(line.id);
  }
  for (const { outcome, buttons } of lines) if (outcome === "queued") markDecided(buttons.clicked);
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
}

function render({ lines, state, refunds }) {
  renderLines(lines);
  const fields = Object.entries(state ?? {}).map(
    ([name, value]) => `${name}=${value === null ? "None" : JSON.stringify(value)}`,
  );
  setText($("#state"), state ? `Ticket(${fields.join(",\n       ")})` : "None");
  setText($("#refunds"), `${refunds}`);
  lastApproval = lines.findLast((line) => line.buttons.approve)?.buttons.approve;
  $("#stranger").disabled = !lastApproval;
  setText($("#stranger small"), lastApproval ? "it uses nothing up" : "ask for a refund first");

  const unsure = remembered("unsure");
  const hasArrived = lines.some((line) => line.event_id === unsure?.id);
  const problem = $("#problem").textContent;
  if (problem === AWAY || (problem === UNSURE && hasArrived)) complain("");
  if (problem === UNSURE && hasArrived && $("#text").value === unsure.text) $("#text").value = "";
}

let asked = 0;
async function refresh() {
  const request = ++asked;
  try {
    const response = await fetch(`/api/${mode()}/`);
    const feed = await response.json();
    if (response.ok && request === asked) render(feed);
  } catch {
    if ($("#problem").hidden) complain(AWAY);
  }
}

function showMode() {
  remember("mode", mode());
  items.clear();
  $("#lines").replaceChildren();
  $("#mode-help").textContent = `${HELP[mode()]} Each mode has its own chat.`;
  refresh();
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#text").value.trim();
  $("#text").value = "";
  if (text) say(text);
};
for (const button of document.querySelectorAll(".suggestions button")) {
  button.onclick = () => say(button.textContent);
}
$("#twice").onclick = async () => {
  const id = newId();
  await say("Where is my parcel?", id);
  await say("Where is my parcel?", id);
};
$("#burst").onclick = async () => {
  for (const text of ["One", "Two", "Three", "Four"]) {
    say(text);
    await pause(150);
  }
};
$("#stop").onclick = () => post("stop");
$("#overload")?.addEventListener("click", () => say("Are you overloaded?"));
$("#stranger").onclick = () => post("click", { token: lastApproval, choice: "approve", stranger: 1 });
$("#modes").onchange = showMode;
$("#reset").onclick = () => {
  document.cookie = "visitor=; max-age=0; path=/";
  localStorage.removeItem("unsure");
  location.reload();
};

$(`#modes [value=${remembered("mode") in HELP ? remembered("mode") : "serial"}]`).checked = true;
showMode();
if (remembered("unsure")) {
  remember("unsure", { ...remembered("unsure"), isSending: false });
  $("#text").value = remembered("unsure").text;
  complain(UNSURE);
}
(async () => {
  for (;; await pause(500)) if (!document.hidden) await refresh();
})();
