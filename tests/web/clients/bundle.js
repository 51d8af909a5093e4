// Bundles a page that runs the docs' snippets, and prints the files that it took.
// Its arguments are the folder of the snippets, the folder for the bundle, and the page's name.
import { build } from "esbuild";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const [snippets, output, name] = process.argv.slice(2);
const here = dirname(fileURLToPath(import.meta.url));

const inReact = (file) => `
  import { StrictMode } from "react";
  import { createRoot } from "react-dom/client";
  import { SupportChat } from "./${file}";
  createRoot(document.querySelector("main")).render(<StrictMode><SupportChat id="main" /></StrictMode>);`;

const plainPage = `
  import { openChat } from "./http-agent.js";
  const $ = (selector) => document.querySelector(selector);
  const chat = await openChat("main", ({ messages, pendingInterrupts }) => {
    $("p").textContent = messages.filter(({ role }) => role !== "tool").map(({ content }) => (content?.step ? "Your parcel: " + content.step : content?.title ?? content)).join(" ");
    $("#approve").hidden = !pendingInterrupts.length;
  });
  $("main").innerHTML = '<p></p><form><input><button>Send</button></form><button id="approve" hidden>Approve</button><button id="stop">Stop</button>';
  $("form").onsubmit = (event) => (event.preventDefault(), chat.send($("input").value).catch(console.error));
  $("#approve").onclick = () => chat.decide(true).catch(console.error);
  $("#stop").onclick = chat.stop;`;

const threadsPage = `
  import { CopilotKitProvider, useThreads } from "@copilotkit/react-core/v2";
  import { createRoot } from "react-dom/client";
  const Threads = () => useThreads({ agentId: "default" }).threads.map(({ id, name }) => <p key={id}>{id}: {name}</p>);
  createRoot(document.querySelector("main")).render(<CopilotKitProvider runtimeUrl="/chat/ag-ui"><Threads /></CopilotKitProvider>);`;

const agUiRuntimePage = `
  import { AssistantRuntimeProvider } from "@assistant-ui/react";
  import { useAgUiRuntime } from "@assistant-ui/react-ag-ui";
  import { createRoot } from "react-dom/client";
  import { ChatAgent } from "./assistant-ui-agent.js";
  import { Thread } from "./assistant-ui.jsx";
  const agent = new ChatAgent("main");
  const Page = () => <AssistantRuntimeProvider runtime={useAgUiRuntime({ agent })}><Thread /></AssistantRuntimeProvider>;
  createRoot(document.querySelector("main")).render(<Page />);`;

// The hook and the snippet must use one copy of `ai`: the one that the hook depends on.
function sdk(hooks) {
  const require = createRequire(join(here, "node_modules", hooks, "package.json"));
  return { "@ai-sdk/react": hooks, ai: dirname(require.resolve("ai/package.json")) };
}

const [contents, alias] = {
  ai6: () => [inReact("use-chat.jsx"), sdk("ai6-react")],
  ai7: () => [inReact("use-chat.jsx"), sdk("ai7-react")],
  "assistant-ui": () => [inReact("assistant-ui.jsx"), sdk("ai7-react")],
  "assistant-ui-ag-ui": () => [agUiRuntimePage, sdk("ai7-react")],
  copilotkit: () => [inReact("copilotkit.jsx")],
  "copilotkit-threads": () => [threadsPage],
  "http-agent": () => [plainPage],
}[name]();

const { metafile } = await build({
  stdin: { contents, loader: "jsx", resolveDir: snippets },
  absWorkingDir: here,
  nodePaths: [join(here, "node_modules")],
  alias,
  bundle: true,
  format: "esm",
  jsx: "automatic",
  splitting: true,
  // In development React runs each effect twice, and CopilotKit loads an inspector.
  define: { "process.env.NODE_ENV": name.startsWith("copilotkit") ? '"production"' : '"development"' },
  loader: { ".woff": "empty", ".woff2": "empty", ".ttf": "empty" },
  outdir: output,
  entryNames: name,
  metafile: true,
  logLevel: "error",
});
console.log(Object.keys(metafile.inputs).filter((file) => !file.includes("node_modules")).join("\n"));
