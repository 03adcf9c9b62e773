// An answer exactly as the model wrote it, with the drafted tokens marked. Formatting would hide some of its tokens.

import { element } from "../dom.js";
import { reader } from "../timeline.js";

export class DraftsView {
  #text = element("div", { className: "source" });
  #turn;
  #read;
  #count = Infinity;
  node = element(
    "div",
    { className: "drafts" },
    element("p", {}, element("mark", {}, "Marked"), " tokens were drafted. The others each ended a step."),
    this.#text,
  );

  constructor(turn) {
    this.#turn = turn;
  }

  /** Shows the first `count` tokens. A replay only adds to what is there. */
  show(count) {
    if (count < this.#count) {
      [this.#read, this.#count] = [reader(this.#turn), 0];
      this.#text.replaceChildren();
    }
    const { drafted } = this.#turn;
    while (this.#count < count) {
      const index = this.#count++;
      if (!index || drafted[index] !== drafted[index - 1]) {
        this.#text.append(element(drafted[index] ? "mark" : "span", {}, new Text()));
      }
      this.#text.lastChild.firstChild.appendData(this.#read(this.#count));
    }
  }
}
