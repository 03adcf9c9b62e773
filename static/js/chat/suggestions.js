// The suggested prompts, a button each.

import { $, button, element } from "../dom.js";
import { json } from "../server.js";

export async function showSuggestions(send) {
  const groups = new Map();
  for (const { group, title, text } of await json("suggestions")) {
    if (!groups.has(group)) groups.set(group, element("section", {}, element("h2", {}, group)));
    const choice = button(title, () => send(text), "idle-only");
    choice.title = text;
    groups.get(group).append(choice);
  }
  $("#suggestions").replaceChildren(...groups.values());
}
