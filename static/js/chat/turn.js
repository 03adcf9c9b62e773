// One prompt and its answer on the page.

import { AnswerView, splitReasoning } from "../answer.js";
import { button, copy, element, onEnter, setText } from "../dom.js";
import * as format from "../format.js";
import { MarkdownView } from "../markdown.js";
import { figures } from "./conversation.js";

const LONG_CHARACTERS = 4000;
const ENDINGS = new Map([
  ["stopped", "Stopped"],
  ["cancelled", "Stopped by the server"],
  ["length", "Cut off at the token limit. Raise Max tokens for more."],
  ["context", "The context is full. Start a new chat, or edit an earlier message."],
]);

/** A prompt is shown as typed, but for its fenced code. */
function promptBody(prompt) {
  const parts = prompt.split(/^(```[^`\n]*\n[^]*?\n```)[ \t]*$/m);
  const shown = (part, index) =>
    index % 2 ? new MarkdownView(part).node : element("p", {}, part.replace(/^\n+|\n+$/g, ""));
  return parts.flatMap((part, index) => (part.trim() ? [shown(part, index)] : []));
}

export class TurnView {
  #actions;
  #answer = new AnswerView();
  #state = element("p", { className: "state" });
  #footer = element("footer");
  #question = element("div", { className: "question" });
  node = element("article", { className: "turn" }, this.#question, this.#answer.node, this.#state, this.#footer);

  /** `actions` has resend(view, prompt), which says whether it did, replay(view) and snippets(view). */
  constructor(turn, actions) {
    this.turn = turn;
    this.#actions = actions;
    this.#showQuestion();
  }

  showText(text = this.turn.text) {
    this.#answer.set(text, this.turn.begins_thinking);
  }

  showState(message, kind = "waiting") {
    setText(this.#state, message);
    this.#state.dataset.kind = kind;
  }

  showReplaying(replaying) {
    // Holding the height keeps the later turns where they are.
    this.#answer.node.style.minHeight = replaying ? `${this.#answer.node.offsetHeight}px` : "";
  }

  /** Scrolls the end of the text so far into view. */
  reveal() {
    const scroller = this.node.closest("#scroller");
    const { top, bottom } = scroller.getBoundingClientRect();
    const end = this.#answer.node.lastElementChild.getBoundingClientRect().bottom;
    if (end < top + 24) scroller.scrollTop += end - top - 120;
    else if (end > bottom - 24) scroller.scrollTop += end - bottom + 24;
  }

  showFinished() {
    const { turn } = this;
    const answer = splitReasoning(turn.text, turn.begins_thinking).answer;
    this.showText();
    this.node.classList.toggle("long", turn.text.length > LONG_CHARACTERS);
    const ending = ENDINGS.get(turn.finish_reason) ?? (turn.text.trim() ? "" : "The model gave an empty answer.");
    this.showState(turn.error ? `Interrupted: ${turn.error}` : ending, turn.error ? "error" : "ended");
    const actions = element(
      "div",
      { className: "actions" },
      button("Copy", ({ target }) => copy(answer, target)),
      button("Regenerate", () => this.#actions.resend(this, turn.prompt), "quiet idle-only"),
      turn.times.length > 1 && button("Replay slowly", () => this.#actions.replay(this), "quiet idle-only"),
      button("Copy as code", () => this.#actions.snippets(this)),
    );
    this.#footer.replaceChildren(...(turn.times.length ? [this.#figures()] : []), actions);
  }

  #figures() {
    const { turn } = this;
    const { rate, firstTokenMs, share } = figures(turn);
    const cached = turn.cached_tokens ? ` (${format.number(turn.cached_tokens)} cached)` : "";
    const items = [
      rate && `${format.rate(rate)} tokens/s`,
      `first token ${format.duration(firstTokenMs)}`,
      `${format.count(turn.prompt_tokens, "token")} in${cached}, ${format.number(turn.times.length)} out`,
      share && `${format.percent(share)} of bandwidth`,
      turn.backend && `${turn.backend} on ${turn.device}`,
    ];
    return element("ul", { className: "figures" }, ...items.map((item) => item && element("li", {}, item)));
  }

  #showQuestion() {
    const edit = button("Edit", () => this.edit(), "quiet idle-only");
    this.#question.replaceChildren(edit, element("div", { className: "bubble" }, ...promptBody(this.turn.prompt)));
    return edit;
  }

  edit(text = this.turn.prompt) {
    const rows = Math.min(text.split("\n").length + 1, 12);
    const field = element("textarea", { value: text, rows, ariaLabel: "Edit your message" });
    const resend = () => {
      if (field.value.trim() && this.#actions.resend(this, field.value)) this.#showQuestion();
    };
    const cancel = () => this.#showQuestion().focus();
    onEnter(field, resend);
    field.addEventListener("keydown", ({ key }) => key === "Escape" && cancel());
    const buttons = [button("Cancel", cancel), button("Resend", resend, "solid idle-only")];
    const actions = element("div", { className: "actions" }, ...buttons);
    this.#question.replaceChildren(element("div", { className: "editor" }, field, actions));
    field.focus();
  }
}
