// The chat's controls. Nothing here loses a prompt or a turn: a failure puts both back, and a removal can be undone.

import { $, button, download, notify, onClick, onEnter, setText } from "../dom.js";
import { codeBlock } from "../markdown.js";
import { GONE } from "../server.js";
import { engine, onReady, poll } from "../status.js";
import { pace } from "../steps.js";
import { keep, recall } from "../storage.js";
import { emptyTimeline, play, rewind } from "../timeline.js";
import { ask } from "./ask.js";
import { Composer } from "./composer.js";
import { fromDocument, messageOf, request, toDocument } from "./conversation.js";
import * as settings from "./settings.js";
import { showSnippets } from "./snippets.js";
import { SpeedPanel } from "./speed.js";
import { showSuggestions } from "./suggestions.js";
import { Thread } from "./thread.js";
import { TurnView } from "./turn.js";

const READABLE_RATE = 60;
const SLOWDOWNS = [2, 5, 10, 20, 50, 100, 200, 500];

let thread, speed, composer;
let running = null; // The answer in progress: { stopper, view, previous, ended }.
let endReplay = () => {};

const actions = {
  resend: (view, message) => send(message, view),
  replay,
  snippets: (view) => showSnippets(engine?.model ?? "monokernel", request(thread.before(view), view.turn)),
};

const tell = (message, options) => notify($("#notice"), message, options);

export function startChat() {
  [thread, speed, composer] = [new Thread(actions), new SpeedPanel(), new Composer(tell)];
  settings.startSettings();
  onEnter(composer.field, sendTyped);
  onClick("#send", sendTyped);
  onClick("#stop", () => running?.stopper.abort());
  onClick("#conversation", ({ target }) => target.matches(".edit-code") && editCode(codeBlock(target)));
  onClick("#new-chat", newChat);
  onClick("#export", exportFile);
  onClick("#import", () => $("#import-file").click());
  $("#import-file").addEventListener("change", importFile);
  document.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || $("#snippets").open) return;
    running?.stopper.abort();
    endReplay();
  });
  window.addEventListener("pagehide", save);
  const suggest = () => showSuggestions(send).catch(() => {}); // The header reports a server that has gone.
  onReady(suggest);
  onReady(() => $("#notice").textContent === GONE && tell(null));
  suggest();

  if (!composer.field.value) composer.message = { prompt: "", ...recall("sessionStorage", "draft") };
  try {
    thread.restore();
  } catch (error) {
    tell(`The saved conversation can't be restored: ${error.message}.`);
  }
  speed.show(thread.turns.at(-1));
  composer.focus();
}

const editCode = ({ code, language }) => composer.attach({ code: code.trimEnd(), language });

function save() {
  const unanswered = running && !running.view.turn.times.length;
  keep("sessionStorage", "draft", unanswered ? composer.merged(running.view.turn) : composer.message);
  if (thread.save(unanswered ? running.previous : thread.views)) return;
  tell("The browser can't store this conversation, so a reload would lose it. Export it to keep it.");
}

function sendTyped() {
  const { message } = composer;
  if (running) return;
  if (message.prompt.trim()) {
    send(message);
    composer.message = { prompt: "" };
  } else if (message.code) {
    tell("Say what to change in the code.", { kind: "info" });
    composer.focus();
  }
}

/** Asks after the last turn, or in place of the turn `replaced` and those that follow it. */
function send(message, replaced = null) {
  if (running) return false;
  endReplay();
  tell(null);
  const previous = thread.views;
  const view = new TurnView({ ...message, ...emptyTimeline() }, actions);
  running = { stopper: new AbortController(), view, previous };
  running.ended = answer(running, replaced);
  return true;
}

async function answer({ stopper, view, previous }, replaced) {
  const { turn } = view;
  const kept = previous.slice(0, replaced ? previous.indexOf(replaced) : undefined);
  // The request leaves first, so that the server works while the page does.
  const asking = ask(kept.map((earlier) => earlier.turn), view, speed, stopper.signal);
  thread.show([...kept, view]);
  setBusy(true);
  speed.chart.giveWay();
  const error = await asking.catch((caught) => caught);
  const stopped = stopper.signal.aborted;
  running = null;
  setBusy(false);
  if (error?.gone && !stopped) poll();

  if (error && !turn.times.length) {
    thread.show(previous);
    speed.show(thread.turns.at(-1));
    if (!replaced) composer.message = composer.merged(turn);
    else if (turn.prompt !== replaced.turn.prompt || turn.code !== replaced.turn.code) {
      replaced.question.edit(messageOf(turn));
    }
    if (stopped) tell("Stopped before the answer began.", { kind: "info" });
    else if (!error.contextFull) tell(error.message);
    else tell(`The context is full. ${error.message}`, { extra: previous.length && button("New chat", newChat) });
    return;
  }

  if (error) turn.finish_reason = stopped ? "stopped" : "error";
  if (error && !stopped) turn.error = error.message;
  view.showFinished();
  speed.chart.giveWay();
  speed.show(turn);
  setText($("#announcer"), `Answer ${thread.views.length} has ended.`);
  if (replaced && replaced !== previous.at(-1)) offerUndo("The later turns were removed.", previous);
  setTimeout(() => running || save(), 500);
}

function setBusy(busy) {
  const focused = document.activeElement;
  $("#chat").classList.toggle("busy", busy);
  $("#conversation").ariaBusy = busy;
  // Send and Stop take each other's place, and a control that goes away would drop the keyboard's focus.
  if (focused === $("#send") || focused === $("#stop")) $(busy ? "#stop" : "#send").focus();
  else if (busy && focused === document.body) composer.focus();
}

function replay(view) {
  endReplay();
  if (running) return;
  const { turn } = view;
  const { tokensPerSecond } = pace(turn);
  const slowdown = SLOWDOWNS.find((factor) => tokensPerSecond / factor <= READABLE_RATE) ?? SLOWDOWNS.at(-1);
  const at = rewind(turn);
  thread.follow(false);
  view.showReplaying(true);
  view.showText({ text: "", count: 0 });
  endReplay = play({
    start: turn.times[0],
    end: turn.times.at(-1),
    slowdown,
    onTick(seconds) {
      const moment = at(seconds);
      view.showText(moment);
      view.reveal();
      speed.show(turn, `Replay, ${slowdown}× slower`, moment.count);
    },
    onEnd() {
      tell(null);
      view.showText();
      view.showReplaying(false);
      speed.show(turn);
    },
  });
  const extra = button("End replay", endReplay);
  tell(`Replaying this answer ${slowdown}× slower, from its own timestamps.`, { kind: "info", extra });
}

async function settle() {
  endReplay();
  running?.stopper.abort();
  await running?.ended;
}

function swap(views, system) {
  thread.show(views);
  settings.setSystemPrompt(system);
  speed.show(thread.turns.at(-1));
  tell(null);
  save();
}

function offerUndo(message, views, system = settings.systemPrompt()) {
  const undo = () => settle().then(() => swap(views, system));
  tell(message, { kind: "info", extra: button("Undo", undo) });
}

async function replaceAll(turns, system, message) {
  await settle();
  const [previous, previousSystem] = [thread.views, settings.systemPrompt()];
  swap(thread.finished(turns), system);
  if (previous.length) offerUndo(message, previous, previousSystem);
  composer.focus();
}

const newChat = () => replaceAll([], settings.systemPrompt(), "Started a new chat.");

function exportFile() {
  const stored = toDocument(thread.turns, settings.systemPrompt());
  download("conversation.json", JSON.stringify(stored), "application/json");
}

async function importFile({ target }) {
  const [file] = target.files;
  if (!file) return;
  try {
    const { turns, system } = fromDocument(JSON.parse(await readText(file)));
    await replaceAll(turns, system, `Imported ${file.name}.`);
  } catch (error) {
    const cause = error instanceof SyntaxError ? `it is not valid JSON (${error.message})` : error.message;
    tell(`${file.name} can't be imported: ${cause}.`);
  }
  target.value = "";
}

async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error("it is not UTF-8 text");
  }
}
