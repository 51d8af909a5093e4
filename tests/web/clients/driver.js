// Drives the real clients. Each line of input is [tab, command, ...arguments], and gets a line of JSON.
import { createInterface } from "node:readline";
// Loading a client blocks for seconds, in which a server would close an idle connection unnoticed.
import { HttpAgent } from "@ag-ui/client";
import { CopilotKitCore } from "@copilotkit/core";
import * as ai6 from "ai6";
import * as ai7 from "ai7";

const tabs = {};
const plainFetch = fetch;
const textOf = (parts) => parts.map((part) => (part.type === "text" ? part.text : "")).join("");

class Tab {
  pending = 0;
  errors = [];

  constructor(site, chat, headers) {
    Object.assign(this, { site, chat, headers });
    // As a load balancer would, it sends each request to the site that is chosen now.
    this.fetch = (url, init) => fetch(String(url).replace("http://site/", this.site), init);
  }

  start(work) {
    this.pending++;
    Promise.resolve(work).catch((error) => this.errors.push(error.message)).finally(() => this.pending--);
  }

  moveTo(site) {
    this.site = site;
  }

  state() {
    return { is_idle: this.isIdle(), errors: this.errors, messages: this.messages(), tools: this.tools(), extras: this.extras() };
  }

  isIdle() {
    return !this.pending;
  }
}

class UseChat extends Tab {
  async open(kind) {
    const ai = { ai6, ai7 }[kind];
    const get = await this.fetch(`http://site/chat/ai/${this.chat}/messages`, { headers: this.headers });
    const messages = await get.json();
    const state = {
      status: "ready",
      messages: messages.length ? await ai.validateUIMessages({ messages }) : [],
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
      snapshot: structuredClone,
    };
    this.client = new ai.AbstractChat({
      id: this.chat,
      state,
      transport: new ai.DefaultChatTransport({ api: "http://site/chat/ai", headers: this.headers, fetch: this.fetch }),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
      onError: (error) => this.errors.push(error.message),
    });
    this.resume();
  }

  send(text, file) {
    const files = file ? [{ type: "file", mediaType: "image/png", filename: "a.png", url: `data:image/png;base64,${file}` }] : [];
    this.start(this.client.sendMessage({ text, files }));
  }

  resume() {
    this.start(this.client.resumeStream());
  }

  again() {
    this.start(this.client.regenerate());
  }

  decide(approved) {
    const asked = this.client.lastMessage.parts.filter((part) => part.state === "approval-requested");
    for (const { approval } of asked) this.start(this.client.addToolApprovalResponse({ id: approval.id, approved }));
  }

  async stop() {
    const body = JSON.stringify({ messageId: this.client.lastMessage.id });
    await this.fetch(`http://site/chat/ai/${this.chat}/stop`, { method: "POST", headers: this.headers, body });
  }

  isIdle() {
    return super.isIdle() && ["ready", "error"].includes(this.client.status);
  }

  messages() {
    return this.client.messages.map(({ parts }) => textOf(parts));
  }

  extras() {
    const parts = this.client.messages.flatMap(({ parts }) => parts);
    return parts.filter(({ type }) => /^(data|source)-/.test(type)).map((part) => part.data ?? { url: part.url, title: part.title });
  }

  tools() {
    const names = { "input-available": "running", "approval-requested": "waiting", "output-denied": "denied" };
    const parts = this.client.messages.flatMap(({ parts }) => parts).filter((part) => part.toolCallId);
    return parts.map((part) => [part.type.slice(5), part.output ?? names[part.state] ?? part.state]);
  }
}

class AgUi extends Tab {
  async open() {
    this.agent = new HttpAgent({ url: "http://site/chat/ag-ui", threadId: this.chat, headers: this.headers, fetch: this.fetch });
    this.resume();
  }

  run(parameters) {
    this.start(this.agent.runAgent(parameters, { onRunErrorEvent: ({ event }) => void this.errors.push(event.message) }));
  }

  send(text, file) {
    const image = { type: "image", source: { type: "data", value: file, mimeType: "image/png" }, metadata: { filename: "a.png" } };
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content: file ? [{ type: "text", text }, image] : text });
    this.run({});
  }

  resume() {
    this.run({});
  }

  again() {
    this.agent.setMessages(this.agent.messages.slice(0, this.agent.messages.findLastIndex((m) => m.role === "user") + 1));
    this.run({ forwardedProps: { regenerate: true } });
  }

  decide(approved) {
    this.run({ resume: this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved } })) });
  }

  async stop() {
    await this.fetch(`http://site/chat/ag-ui/agent/default/stop/${this.chat}`, { method: "POST", headers: this.headers });
  }

  messages() {
    const spoken = this.agent.messages.filter(({ role }) => !["tool", "activity"].includes(role));
    return spoken.map(({ content }) => (Array.isArray(content) ? textOf(content) : (content ?? "")));
  }

  extras() {
    return this.agent.messages.filter(({ role }) => role === "activity").map(({ content }) => content);
  }

  tools() {
    const { messages, pendingInterrupts } = this.agent;
    return messages.flatMap(({ toolCalls }) => toolCalls ?? []).map(({ id, function: { name } }) => {
      const result = messages.find(({ toolCallId }) => toolCallId === id)?.content;
      const state = pendingInterrupts.some(({ toolCallId }) => toolCallId === id) ? "waiting" : "running";
      return [name, result === "Not approved." ? "denied" : (result ?? state)];
    });
  }
}

class CopilotKit extends AgUi {
  async open() {
    globalThis.window ??= {}; // It asks for the runtime's agents only in a browser.
    this.core = new CopilotKitCore({ runtimeUrl: `${this.site}chat/ag-ui`, headers: this.headers });
    this.core.subscribe({ onError: ({ error }) => void this.errors.push(error.message) });
    while (!(this.agent = this.core.getAgent("default"))) await new Promise((resolve) => setTimeout(resolve, 10));
    this.agent.threadId = this.chat;
    this.resume();
  }

  // CopilotKit takes no fetch of ours, so the global one has to choose the site.
  moveTo(site) {
    globalThis.fetch = (url, init) => plainFetch(String(url).replace(this.site, site), init);
  }

  run(parameters) {
    this.start(this.core.runAgent({ agent: this.agent, ...parameters }));
  }

  resume() {
    this.start(this.core.connectAgent({ agent: this.agent }));
  }

  stop() {
    this.core.stopAgent({ agent: this.agent });
  }
}

console.log = console.warn = console.info = console.error;
for await (const line of createInterface({ input: process.stdin })) {
  const [name, command, ...rest] = JSON.parse(line);
  if (command === "open") {
    const [kind, ...options] = rest;
    await (tabs[name] = new ({ "ag-ui": AgUi, copilotkit: CopilotKit }[kind] ?? UseChat)(...options)).open(kind);
  } else await tabs[name][command](...rest);
  process.stdout.write(`${JSON.stringify(tabs[name].state())}\n`);
}
process.exit();
