// The buttons beside the widget. The chat itself is all the widget's.
const $ = (selector) => document.querySelector(selector);
const chat = $("chat-state");
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
await customElements.whenDefined("chat-state");

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

chat.cards = {
  parcel({ order, step, done, of }) {
    const card = element("div", { className: "parcel" });
    card.append(element("strong", { textContent: `Order ${order}` }), element("progress", { max: of, value: done, ariaLabel: step }), step);
    return card;
  },
};

function log(label, text) {
  const [line, badge] = [document.createElement("li"), document.createElement("b")];
  badge.textContent = badge.className = label;
  line.append(badge, ` ${text.slice(0, 80)}`);
  $("#log").prepend(line);
}

function untilTextIsWritten() {
  return new Promise((resolve) => {
    chat.addEventListener("chat:change", function check() {
      if (!chat.querySelector("[aria-busy=true] .chat-text > *")) return;
      chat.removeEventListener("chat:change", check);
      resolve();
    });
  });
}

function post(url) {
  return fetch(url, { method: "POST", headers: { "X-CSRFToken": $("[name=csrfmiddlewaretoken]").value } });
}

async function showRefunds() {
  const { orders } = await (await fetch("/refunds/")).json();
  $("#refunds").textContent = orders.join(", ") || "none";
}

chat.addEventListener("chat:sent", ({ detail: { route, text, outcome, error, stopped } }) => {
  if (route === "feedback") log("feedback", error ?? "saved");
  else if (route === "stop") log("stop", `ended ${stopped} turn`);
  else log(outcome ?? "refused", [text ?? "a click", error].filter(Boolean).join(": "));
});

chat.addEventListener("chat:forget", () => {
  $("#log").replaceChildren();
  $("#refunds").textContent = "none";
});

let lastState;
chat.addEventListener("chat:change", ({ detail: { state, attempt } }) => {
  if (`${state} ${attempt}` === lastState) return;
  lastState = `${state} ${attempt}`;
  if (state === "retrying") log("retry", `attempt ${attempt} failed`);
  if (state === "running" && attempt > 1) log("rerun", `attempt ${attempt} has begun`);
  if (state === "ended") showRefunds().catch(() => {});
});

const experiments = {
  twice() {
    const id = `twice-${Date.now()}`;
    for (const _ of [1, 2]) chat.send("Where is my parcel?", { id });
  },
  async burst() {
    chat.send("One");
    await untilTextIsWritten();
    chat.send("Two");
    chat.send("Three");
  },
  overload: () => chat.send("Are you overloaded?"),
  story: () => chat.send("Tell me a long story"),
  async payout() {
    const { count } = await (await post("/pay-out/")).json();
    log("notice", count ? `${count} marked as paid out` : "none is left: ask for a refund first");
  },
  async kill() {
    experiments.story();
    await untilTextIsWritten();
    await pause(700);
    log("killed", "the answer goes on once the server is back");
    post("/kill/").catch(() => {});
  },
};
for (const button of document.querySelectorAll("#experiments button")) button.onclick = experiments[button.id];
for (const button of document.querySelectorAll("#suggestions button")) button.onclick = () => chat.send(button.textContent);
showRefunds();
