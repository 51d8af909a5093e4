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
let shown = "";
let lastApproval = null;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function complain(text) {
  Object.assign($("#problem"), { textContent: text, hidden: !text });
}

function send(path, fields) {
  const body = new URLSearchParams({ id: newId(), ...fields });
  body.set("csrfmiddlewaretoken", $("[name=csrfmiddlewaretoken]").value);
  return fetch(`/api/${mode()}/${path}/`, { method: "POST", body });
}

async function post(path, fields) {
  complain("");
  setTimeout(refresh, 60);
  try {
    const response = await send(path, fields);
    if (!response.ok) complain((await response.json()).error);
    await refresh();
    return response.ok;
  } catch {
    complain("The server did not answer. Send it again once it is back.");
    return false;
  }
}

const say = (text, id = newId()) => post("message", { id, text });

function choices(buttons) {
  const row = element("div", "choices");
  for (const [choice, token] of Object.entries(buttons).sort()) {
    const button = element("button", choice === "approve" ? "primary" : "", choice);
    button.onclick = () => post("click", { token, choice });
    row.append(button);
  }
  return row;
}

function render({ lines, state, refunds }) {
  const items = [];
  const awaiting = new Map(); // The badges of each event's deliveries that have no outcome yet.
  lastApproval = null;
  for (const { kind, text, event_id: id, buttons } of lines) {
    if (kind === "outcome") {
      const badge = awaiting.get(id)?.pop();
      if (badge) Object.assign(badge, { className: `outcome ${text}`, textContent: text });
      continue;
    }
    const item = element("li", kind);
    item.append(Object.assign(element("div", "bubble", text), { dir: "auto" }));
    if (kind === "user" || kind === "click") {
      const badge = item.appendChild(element("span", "outcome pending", "…"));
      awaiting.set(id, [...(awaiting.get(id) ?? []), badge]);
    } else if (buttons.approve) {
      item.append(choices(buttons));
      lastApproval = buttons.approve;
    }
    items.push(item);
  }
  $("#lines").replaceChildren(...items);
  $("#lines").scrollTop = $("#lines").scrollHeight;
  const fields = Object.entries(state ?? {}).map(
    ([name, value]) => `${name}=${value === null ? "None" : JSON.stringify(value)}`,
  );
  $("#state").textContent = state ? `Ticket(${fields.join(",\n       ")})` : "None";
  $("#refunds").textContent = refunds;
  $("#stranger").disabled = !lastApproval;
  $("#stranger small").textContent = lastApproval ? "it uses nothing up" : "ask for a refund first";
}

let asked = 0;
async function refresh() {
  const request = ++asked;
  $("#mode-help").textContent = `${HELP[mode()]} Each mode has its own chat.`;
  const response = await fetch(`/api/${mode()}/`).catch(() => null);
  const body = response?.ok && (await response.text());
  if (body && request === asked && body !== shown) render(JSON.parse((shown = body)));
}

$("#composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("#text").value.trim();
  $("#text").value = "";
  if (text && !(await say(text))) $("#text").value ||= text;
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
$("#overload").onclick = () => say("Are you overloaded?");
$("#stranger").onclick = () => post("click", { token: lastApproval, choice: "approve", stranger: 1 });
$("#modes").onchange = refresh;
$("#reset").onclick = () => {
  document.cookie = "visitor=; max-age=0; path=/";
  location.reload();
};

(async () => {
  for (;; await pause(500)) if (!document.hidden) await refresh().catch(() => null);
})();
