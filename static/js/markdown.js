// Shows growing Markdown. New text is painted at once as plain text, and then replaced by the server's HTML.
// That HTML is the only markup that reaches the page, and the server escapes all text in it.

import { $, copy, element } from "./dom.js";
import { json } from "./server.js";

const MIN_GAP_MS = 30;
const FLOWS = "ul, ol, li, blockquote, p, h1, h2, h3, h4, h5, h6";

const unformatted = new Set();

export function startMarkdown() {
  document.addEventListener("click", ({ target }) => {
    if (target.matches?.(".code .copy")) copy(codeBlock(target).code, target);
  });
  json("render", { text: "```python\npass" }).catch(() => {}); // Starts the server's renderer.
}

/** The code block that holds `node`. */
export function codeBlock(node) {
  const block = node.closest(".code");
  const label = $(".code-bar span", block).textContent;
  return { code: $("code", block).textContent, language: label === "text" ? "" : label };
}

/** Tries again on the text that stayed plain because the server was away. */
export function reformat() {
  for (const view of [...unformatted]) view.format();
}

function parse(html) {
  return element("template", { innerHTML: html }).content;
}

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #tail = element("span", { className: "tail" }); // The text past what has been formatted.
  #text = "";
  #formatted = 0; // Characters that #open and the settled blocks before it show.
  #settled = 0; // Characters whose blocks will never change.
  #open = []; // The other blocks: { html, lines, node }.
  #generation = 0;
  #busy = false;

  constructor(text = "") {
    this.node.append(this.#tail);
    this.set(text);
  }

  set(source) {
    const text = source.trimEnd(); // White space shows nothing until something follows it.
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#clear();
    this.#tail.append(text.slice(this.#text.length));
    this.#text = text;
    this.format();
  }

  /** One request at a time, each for all the text so far that is not settled. */
  async format() {
    if (this.#busy) return;
    this.#busy = true;
    unformatted.delete(this);
    try {
      while (this.#text.length > this.#formatted) {
        const [source, generation, began] = [this.#text, this.#generation, performance.now()];
        const reply = await json("render", { text: source.slice(this.#settled).toWellFormed() });
        if (generation === this.#generation) this.#apply(reply, source.length);
        await new Promise((resolve) => setTimeout(resolve, Math.max(MIN_GAP_MS, performance.now() - began)));
      }
    } catch (error) {
      if (error.gone === false) this.#formatted = Infinity; // The server gave up on this text, so it stays plain.
      else unformatted.add(this);
    } finally {
      this.#busy = false;
    }
  }

  #clear() {
    this.#generation++;
    [this.#text, this.#formatted, this.#settled, this.#open] = ["", 0, 0, []];
    this.#tail.replaceChildren();
    this.node.replaceChildren(this.#tail);
  }

  #apply({ blocks, settled, settled_length: settledLength }, length) {
    this.#tail.remove();
    for (const stale of this.#open.slice(blocks.length)) stale.node.remove();
    blocks.forEach((block, index) => this.#place(block, this.#open[index]));
    this.#open = blocks.slice(settled);
    this.#settled += settledLength;
    this.#formatted = length;
    this.#tail.textContent = this.#text.slice(length);
    this.#end().append(this.#tail);
  }

  #place(block, old) {
    const same = old?.html === block.html;
    block.node = same ? old.node : parse(block.html).firstElementChild;
    if (!old) this.node.append(block.node);
    else if (!same) old.node.replaceWith(block.node);
    if (!block.lines) return;

    const code = $("code", block.node);
    let kept = 0;
    while (same && kept < block.lines.length && old.lines[kept] === block.lines[kept]) kept++;
    while (code.childElementCount > kept) code.lastElementChild.remove();
    code.append(parse(block.lines.slice(kept).join("")));
  }

  /** Where the next character most likely belongs. */
  #end() {
    let node = this.node;
    while (node.lastElementChild?.matches(FLOWS)) node = node.lastElementChild;
    const line = node.lastElementChild?.matches(".code") && $("code", node.lastElementChild).lastElementChild;
    return line && !line.textContent.endsWith("\n") ? line : node;
  }
}
