// The turns on the page, and their copy in the tab's storage.

import { $, followEnd } from "../dom.js";
import { keep, recall } from "../storage.js";
import { fromDocument, toDocument } from "./conversation.js";
import { TurnView } from "./turn.js";

export class Thread {
  views = [];
  follow = followEnd($("#scroller"), $("#conversation"));
  #actions;

  constructor(actions) {
    this.#actions = actions;
  }

  get turns() {
    return this.views.map((view) => view.turn);
  }

  before(view) {
    return this.turns.slice(0, this.views.indexOf(view));
  }

  finished(turns) {
    const views = turns.map((turn) => new TurnView(turn, this.#actions));
    for (const view of views) view.showFinished();
    return views;
  }

  /** Views that stay are not touched, so a long conversation costs a new turn nothing. */
  show(views) {
    for (const view of this.views) if (!views.includes(view)) view.node.remove();
    $("#conversation").append(...views.map((view) => view.node).filter((node) => !node.isConnected));
    this.views = views;
    $("#welcome").hidden = views.length > 0;
    $("#export").disabled = views.length === 0;
    this.follow();
  }

  /** Each tab has its own conversation. Returns whether it fitted. */
  save(views = this.views) {
    const turns = views.map(({ turn }) => ({ finish_reason: "stopped", ...turn }));
    return keep("sessionStorage", "conversation", toDocument(turns));
  }

  restore() {
    const stored = recall("sessionStorage", "conversation");
    this.show(stored ? this.finished(fromDocument(stored).turns) : []);
  }
}
