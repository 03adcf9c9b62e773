// The suggested prompts, a button each.

import { $, button, element } from "../dom.js";
import { json } from "../server.js";
import { messageOf } from "./conversation.js";

export async function showSuggestions(send) {
  const groups = new Map();
  for (const { group, title, text, code, language } of await json("suggestions")) {
    if (!groups.has(group)) groups.set(group, element("section", {}, element("h2", {}, group)));
    const choice = button(title, () => send(messageOf({ prompt: text, code, language })), "idle-only");
    choice.title = `${text}\n\n${code}`.trim();
    groups.get(group).append(choice);
  }
  $("#suggestions").replaceChildren(...groups.values());
}
