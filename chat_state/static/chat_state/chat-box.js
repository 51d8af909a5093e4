// The box in which a message is written.

const { build, button, isSubmitKey } = await import(document.querySelector('script[data-chat-module="elements"]').src);

/** Its draft is `{text, files}`, and each file is `{name, content}`. */
export class Box {
  #files = [];
  #textarea;
  #attached;
  #word;
  #actions;

  /** `actions` are `send(draft)`, `change(draft)` and `removeFile(file)`. */
  constructor(part, word, actions) {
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
      this.add({ files: [...picker.files].map((content) => ({ name: content.name, content })) });
      picker.value = "";
    };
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
      return build(["span", { class: "chat-chip chat-picked" }, file.name, button("", remove, label)]);
    }));
    this.#actions.change(this.draft);
  }
}
