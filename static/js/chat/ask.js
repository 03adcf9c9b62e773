// Streams one answer into its turn.

import { oncePerFrame } from "../dom.js";
import * as format from "../format.js";
import { stream } from "../server.js";
import { isLoading, loaded } from "../status.js";
import { extend } from "../timeline.js";
import { request } from "./conversation.js";
import * as settings from "./settings.js";

/** Resolves when the answer is complete. Whatever it throws, `view.turn` holds all that came. */
export async function ask(earlier, view, speed, signal) {
  const { turn } = view;
  view.showState(isLoading() ? "Waiting for the model to load" : "Sending");
  if (isLoading()) await loaded(signal);
  Object.assign(turn, { system: settings.systemPrompt(), options: settings.options() });

  let live = true;
  const paint = oncePerFrame(() => {
    if (!live) return;
    view.showState("");
    view.showText();
    speed.show(turn, "Live");
  });
  const handle = ({ type, result, ...event }) => {
    if (type === "accepted") Object.assign(turn, event);
    if (type === "reading") {
      const share = event.prefilled ? `: ${Math.floor((100 * event.prefilled) / turn.prompt_tokens)}%` : "";
      view.showState(`Reading ${format.count(turn.prompt_tokens, "token")}${share}`);
    }
    if (type === "queued") {
      view.showState(`Queued: the engine is busy, with ${format.count(event.waiting, "request")} in line`);
    }
    if (type !== "tokens") return false;
    extend(turn, event);
    paint();
    return result && Object.assign(turn, result);
  };
  try {
    await stream("chat", request(earlier, turn), signal, handle);
  } finally {
    live = false;
  }
}
