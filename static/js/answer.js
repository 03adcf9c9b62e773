// A model's text: its reasoning, if any, folded away above the answer itself.

import { element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const TAGS = [
  ["<think>", "</think>"],
  ["[THINK]", "[/THINK]"],
  ["<|channel>thought", "<channel|>"],
];

/** Some chat templates write the opening tag themselves, and then the text `beginsThinking` without it. */
export function splitReasoning(text, beginsThinking = false) {
  const trimmed = text.trimStart();
  const tagged = TAGS.find(([open]) => trimmed.startsWith(open));
  if (!tagged && !beginsThinking) return { reasoning: "", answer: text, thinking: false };
  const [open, close] = tagged ?? TAGS[0];
  const rest = tagged ? trimmed.slice(open.length) : trimmed;
  const end = rest.indexOf(close);
  if (end < 0) return { reasoning: rest.trimStart(), answer: "", thinking: true };
  return { reasoning: rest.slice(0, end).trim(), answer: rest.slice(end + close.length).trimStart(), thinking: false };
}

export class AnswerView {
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary", {}, "Reasoning");
  #fold = element("details", { className: "reasoning", hidden: true }, this.#summary, this.#reasoning.node);
  #thinking = false;
  node = element("div", { className: "answer" }, this.#fold, this.#answer.node);

  set(text, beginsThinking) {
    const { reasoning, answer, thinking } = splitReasoning(text, beginsThinking);
    this.#fold.hidden = !reasoning;
    // Open while it is written, then shut; in between and afterwards the reader decides.
    if (thinking !== this.#thinking) this.#fold.open = this.#thinking = thinking;
    this.#reasoning.set(reasoning);
    this.#answer.set(answer);
  }
}
