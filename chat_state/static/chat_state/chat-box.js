// The box in which a message is written.

const { button, isSubmitKey } = await import(document.querySelector('script[data-chat-module="elements"]').src);
const { fileChip, fromPicked } = await import(document.querySelector('script[data-chat-module="files"]').src);

/** Its draft is `{text, files}`. */
export class Box {
  #files = [];
  #textarea;
  #attached;
  #word;
  #actions;
  #limits;

  /** `actions` are `send(draft)`, `change(draft)`, `removeFile(file)` and `setProblem(text)`. */
  constructor(part, word, actions, limits) {
    this.#limits = limits;
    [this.#textarea, this.#attached, this.#word, this.#actions] = [part(".chat-form textarea"), part(".chat-attached"), word, actions];
    const [form, picker] = [part(".chat-form"), part("[type=file]")];
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.isEmpty) return;
      const { draft } = this;
      this.clear();
      actions.send(draft);
    };
    this.#textarea.oninput = () => actions.change(this.draft);
    this.#textarea.onkeydown = (event) => {
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      form.requestSubmit();
    };
    part(".chat-attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#pick(picker.files);
      picker.value = "";
    };
    // Cells that are copied from a spreadsheet come as text, and as a picture too.
    this.#textarea.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      // A file manager gives the files' names as text.
      const text = event.clipboardData.getData("text/plain");
      if ([...files].some(({ name }) => text.includes(name))) event.preventDefault();
      this.#pick(files);
    };
    const widget = form.parentElement;
    for (const name of ["dragover", "dragleave", "drop"]) {
      widget.addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        widget.toggleAttribute("data-dropping", name === "dragover");
        if (name !== "drop") return;
        const folders = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter((entry) => entry?.isDirectory).map((entry) => entry.name);
        this.#pick([...event.dataTransfer.files].filter((file) => !folders.includes(file.name)), folders);
      });
    }
  }

  #pick(picked, folders = []) {
    const { max_file, max_files } = this.#limits;
    const files = fromPicked(picked);
    const [large, fitting] = [true, false].map((isLarge) => files.filter(({ content }) => content.size > max_file === isLarge));
    const room = Math.max(max_files - this.#files.length, 0);
    const problems = [...folders.map((name) => this.#word("folder", name)), ...large.map(({ name }) => this.#word("file too large", name))];
    if (fitting.length > room) problems.push(this.#word("too many files", max_files));
    this.#actions.setProblem(problems.join(" "));
    this.add({ files: fitting.slice(0, room) });
    this.focus();
  }

  get draft() {
    return { text: this.#textarea.value, files: this.#files };
  }

  get isEmpty() {
    return !this.#textarea.value.trim() && !this.#files.length;
  }

  focus() {
    this.#textarea.focus({ preventScroll: true });
  }

  clear() {
    this.#textarea.value = "";
    this.#setFiles([]);
  }

  /** Puts text before what is there, and adds files. */
  add({ text = "", files = [] }) {
    if (text) this.#textarea.value = [text, this.#textarea.value].filter(Boolean).join("\n\n");
    this.#setFiles([...this.#files, ...files]);
  }

  #setFiles(files) {
    this.#files = files;
    this.#attached.replaceChildren(...files.map((file) => {
      const remove = () => {
        this.#setFiles(this.#files.filter((each) => each !== file));
        this.#actions.removeFile(file);
        this.focus();
      };
      const label = { "aria-label": this.#word("remove", file.name) };
      return fileChip(file, "picked", button("", remove, label));
    }));
    this.#actions.change(this.draft);
  }
}
